"""What happened to a run and what to do next, in the words that the status and the report share."""

import os
import shlex
from collections import Counter
from itertools import pairwise

from msgspec import Struct

from guarded_run.causes import FROM_OUTSIDE, Cause
from guarded_run.judging.verdicts import Verdict
from guarded_run.records.liveness import LOST_AFTER
from guarded_run.summary import Attempt
from guarded_run.views import words
from guarded_run.views.runs import Run
from guarded_run.views.safety import clean_line

_QUEUE_COMMANDS = {"slurm": "squeue -j", "pbs": "qstat", "condor": "condor_q", "htcondor": "condor_q"}
_READ_THE_END = "Read the end of its logs"
_TONES = {"running": "busy", "succeeded": "good", "failed": "bad", "lost": "bad", "stuck": "bad"}


class Forecast(Struct, frozen=True):
    """Seconds from now."""

    eta: float | None = None
    walltime_left: float | None = None

    @property
    def overruns(self) -> bool:
        return self.eta is not None and self.walltime_left is not None and self.eta > self.walltime_left


def pause(run: Run) -> Verdict | None:
    """The present verdict, if the job lives and is not making progress."""
    verdict = run.summary.verdict
    is_live = run.state == "running" and run.attempt.ended_at is None
    return verdict if is_live and verdict and verdict.state != "progressing" else None


def label(run: Run) -> str:
    """The state in one word."""
    if run.state != "running":
        return run.state
    if run.silent_for >= LOST_AFTER:
        return "silent"
    if run.attempt.ended_at is not None:
        return "restarting" if run.attempt.action == "restart" else "ending"
    verdict = pause(run)
    if verdict and verdict.state in ("broken", "deadlocked"):
        return "stuck"
    return "paused" if verdict and verdict.state != "working" and run.attempt.last_step_at else "running"


def tone(run: Run) -> str:
    """good, busy, warn, bad or plain."""
    return "plain" if run.state == "cancelled" else _TONES.get(label(run), "warn")


def needs_attention(run: Run) -> bool:
    return label(run) in ("failed", "stopped", "lost", "stuck", "silent")


def forecast(run: Run) -> Forecast:
    if run.state != "running":
        return Forecast()
    attempt, deadline = run.attempt, run.summary.deadline
    eta = None
    # A counter that starts over each epoch says nothing of the end, and neither does a dead job's rate.
    if label(run) == "running" and attempt.global_steps and attempt.rate and attempt.rate > 0:
        step, total = attempt.last_step, attempt.total_steps
        if step is not None and total and step <= total:
            eta = min((total - step) / attempt.rate, 1e12)
    return Forecast(eta, None if deadline is None else max(deadline - run.now, 0))


def program(run: Run) -> str:
    """What tells one job from another at a glance: the script or module, past its launchers."""
    command = run.attempt.command
    parts = " ".join(command).split()
    script = next((part for part in parts if part.endswith((".py", ".sh"))), None)
    module = next((part for flag, part in reversed(list(pairwise(parts))) if flag == "-m"), None)
    return os.path.basename(script or module or "".join(command[:1]))


def argument(run: Run) -> str:
    """The run's folder, ready to paste into a shell."""
    return shlex.quote(clean_line(str(run.folder.path)))


def is_fault(attempt: Attempt) -> bool:
    return attempt.cause != Cause.NONE and attempt.cause not in FROM_OUTSIDE


def last_interrupted(run: Run) -> Attempt | None:
    return next((past for past in reversed(run.summary.attempts) if past.cause != Cause.NONE), None)


def last_stepped(run: Run) -> Attempt:
    return next((past for past in reversed(run.summary.attempts) if past.last_step is not None), run.attempt)


def place(culprit: Attempt) -> str:
    """Such as "rank 3 on n2"."""
    rank = "" if culprit.rank is None else f"rank {culprit.rank}"
    return f"{rank} on {culprit.host}".strip() if culprit.host else rank


def cause_and_place(attempt: Attempt) -> str:
    return f"{attempt.cause} ({place(attempt)})" if place(attempt) else attempt.cause.value


def verdict_text(run: Run, verdict: Verdict) -> str:
    text = f"{verdict.state}: {verdict.reason}" if verdict.reason else verdict.state
    if verdict.seconds_left is None:
        return text
    left = words.duration(max(verdict.seconds_left - run.silent_for, 0))
    return f"{text} (limit in {left})"


def headline(run: Run) -> str:
    """One sentence."""
    attempt, stepped = run.attempt, last_stepped(run)
    at_step = _at_step(stepped)
    match label(run):
        case "succeeded":
            return f"Succeeded{at_step}{_recoveries(run)}."
        case "lost":
            return f"The guard is gone and left no result. It was last heard from{at_step}."
        case "silent":
            return f"The guard lives, but has written nothing for {words.duration(run.silent_for)}."
        case "stuck" | "paused" as word:
            return f"{word.capitalize()}{at_step}."
        case "running":
            return f"Running{_at_step(attempt)}{_recoveries(run)}."
        case "cancelled":
            return f"Cancelled{at_step}."
        case other:
            why = "" if attempt.cause == Cause.NONE else f": {cause_and_place(attempt)}"
            return f"{other.capitalize()}{_at_step(attempt)}{why}."


def _at_step(attempt: Attempt) -> str:
    if attempt.last_step is None:
        return ""
    return f" at step {attempt.last_step:,}" + (f" of {attempt.total_steps:,}" if attempt.total_steps else "")


def _recoveries(run: Run) -> str:
    causes = Counter(past.cause for past in run.summary.attempts[:-1] if past.cause != Cause.NONE)
    named = [f"{cause} x{count}" if count > 1 else cause for cause, count in causes.most_common(3)]
    others = sum(count for _, count in causes.most_common()[3:])
    if others:
        named.append(f"{others} more")
    listed = " and ".join(filter(None, (", ".join(named[:-1]), *named[-1:])))
    return f", after recovering from {listed}" if named else ""


def explanation(run: Run) -> list[str]:
    """Why the run is in its state: the error, and the guard's reason for what it did."""
    if verdict := pause(run):
        return [verdict_text(run, verdict)]
    if label(run) in ("running", "succeeded", "lost", "silent"):
        return []
    return [line for line in (run.attempt.headline, decision(run.attempt)) if line]


def decision(attempt: Attempt) -> str:
    verb = {"restart": "Restarted", "requeue": "Requeued"}.get(attempt.action or "", "Not run again")
    return f"{verb}: {attempt.reason.rstrip('.')}." if attempt.reason else ""


def next_steps(run: Run) -> list[str]:
    """The most useful first. `next_command` is shown apart."""
    attempt = run.attempt
    ask = _QUEUE_COMMANDS.get(run.summary.scheduler.lower())
    ask_scheduler = f"{ask} {attempt.job_id}" if ask and attempt.job_id else None
    host = run.summary.guard.host if run.summary.guard else "its host"
    match label(run):
        case "lost":
            check = f"Check that the job is over ('{ask_scheduler}')" if ask_scheduler else _READ_THE_END
            return [
                f"{check}, then start it again.",
                f"The guard was killed, or {host} went down or cannot write to the run folder.",
            ]
        case "silent":
            return [f"Check on {host} whether the guard is suspended, or the run folder's disk is full."]
        case "stuck" | "paused":
            return [f"See where each rank waits: guarded-run stacks {argument(run)}"]
        case "requeued":
            check = f"; '{ask_scheduler}' shows whether it is still queued" if ask_scheduler else ""
            return [f"Wait: it continues when the scheduler starts it again{check}."]
        case "failed":
            return attempt.advice or [f"{_READ_THE_END}."]
        case "stopped":
            return attempt.advice or ["Run it again to continue."]
        case "succeeded" if run.summary.next_command:
            return ["Keep the correction: next time, start with the command that worked."]
        case "running" if forecast(run).overruns:
            return ["At this rate it will not finish within the walltime; make sure that it can resume."]
    return []
