"""What must hold after every run. Each check yields what it finds wrong."""

import json
import time
from contextlib import suppress

import msgspec
import psutil

from guarded_run.summary import Summary
from integration.soak.scenarios import HANGS

KEEPERS_GRACE = 15  # after a KILL to the guard, its keeper ends the job


def violations(trial, weights):
    if trial.timed_out:
        return ["it never ended"]
    found = [*no_orphan(trial), *no_lost_checkpoint(trial), *no_double_requeue(trial), *no_bug(trial)]
    try:
        summary = msgspec.json.decode((trial.run_dir / "summary.json").read_bytes(), type=Summary)
    except (FileNotFoundError, msgspec.MsgspecError, UnicodeError, RecursionError) as error:
        summary = None
        never_began = isinstance(error, FileNotFoundError) and not (trial.path / "out").exists()
        was_full = isinstance(error, FileNotFoundError) and trial.scenario.has("fill_disk")
        if not (never_began or was_full or _was_damaged_last(trial)):
            found.append(f"no valid summary: {error}")
    if summary:
        found += [*true_summary(trial, summary), *no_false_kill(trial, summary)]
        found += leaves_a_faulty_node(trial, summary)
    return [*found, *stays_cancelled(trial), *finishes(trial, summary, weights)]


def _exit_code(trial):
    """Of the last guard; None if its shell did not see it end."""
    codes = trial.lines("exit-codes")
    return int(codes[-1]) if codes and len(codes) == len(trial.lines("guard.pid")) else None


def _was_damaged_last(trial):
    """A blow may fall between the guard's last write and its end."""
    return trial.scenario.has("corrupt", "kill_and_corrupt") and trial.damaged == _summary_bytes(trial)


def _summary_bytes(trial):
    with suppress(FileNotFoundError):
        return (trial.run_dir / "summary.json").read_bytes()
    return b"missing"


def no_orphan(trial):
    was_killed = trial.scenario.has("kill", "kill_and_corrupt") or trial.job or _exit_code(trial) is None
    give_up_at = time.monotonic() + (KEEPERS_GRACE if was_killed else 0)
    while (left := trial.processes()) and time.monotonic() < give_up_at:
        time.sleep(0.2)
    for process in left:
        with suppress(psutil.Error):
            yield f"orphan: {' '.join(process.cmdline())}"


def no_lost_checkpoint(trial):
    if trial.saved_steps != sorted(trial.saved_steps):
        yield f"the checkpoint went back: {trial.saved_steps}"


def no_double_requeue(trial):
    """Slurm counts the requeues that it carries out, and each allocation notes that count."""
    counts = list(map(int, trial.lines("allocations")))
    if counts != list(range(len(counts))) and not trial.scenario.has("preempt"):
        yield f"requeued twice from one allocation: {counts}"
    reasons = trial.scenario.has("ecc", "sigkill", "fill_disk", "preempt", *HANGS) or trial.scenario.walltime
    if len(counts) > 1 and not reasons:
        yield "requeued for no reason"


def leaves_a_faulty_node(trial, summary):
    if trial.scenario.slurm in ("well", "slow", "loses-answers") and not trial.scenario.has("preempt"):
        nodes = trial.lines("nodes")
        is_known = any(attempt.cause == "gpu-hardware" for attempt in summary.attempts)
        if is_known and len(nodes) > 1 and len(set(nodes)) == 1:
            yield f"it came back on the faulty node: {nodes}"


def no_bug(trial):
    with suppress(FileNotFoundError):
        console = (trial.path / "console.log").read_text(errors="replace")
        for line in console.splitlines():
            if "internal error" in line or ('File "' in line and "/guarded_run/" in line):
                yield f"a bug in the guard: {line.strip()}"
                break


def true_summary(trial, summary):
    code = _exit_code(trial)
    if trial.scenario.has("fill_disk") or _was_damaged_last(trial) or code in (None, 137):
        return
    died_in_start_up = code == 143 and trial.attempts_at_cancel is not None
    if summary.exit_code != code and not died_in_start_up:
        yield f"the guard exited {code}, and its summary says {summary.outcome}, {summary.exit_code}"
    if summary.outcome == "succeeded" and not (trial.path / "out/final.json").exists():
        yield "succeeded without final weights"


def no_false_kill(trial, summary):
    stalls = [attempt.headline for attempt in summary.attempts if attempt.cause == "stall"]
    if len(stalls) > trial.scenario.has(*HANGS):
        yield f"false kill: {stalls}"
    if trial.scenario.resumes and summary.cause == "did-not-resume":
        yield "false kill: it did resume"


def stays_cancelled(trial):
    if trial.attempts_at_cancel is not None:
        # One attempt may have been starting, and the folder of another may not have been made yet.
        if len(list(trial.run_dir.glob("**/attempt-*"))) > trial.attempts_at_cancel + 2:
            yield "it ran again after a cancel"
        if trial.job and trial.job.restarts > trial.restarts_at_cancel:
            yield "it was requeued after a cancel"


def finishes(trial, summary, weights):
    scenario, final = trial.scenario, trial.path / "out/final.json"
    if final.exists():
        if json.loads(final.read_text())["weights"] != weights:
            yield "the final weights differ from an undisturbed run's"
        return
    last = summary.attempts[-1] if summary and summary.attempts else None
    cannot_requeue = scenario.slurm in ("failing", "flaky")
    excused = (
        trial.attempts_at_cancel is not None
        or not scenario.resumes
        or (scenario.has("ecc") and (cannot_requeue or scenario.slurm in (None, "absent")))
        or (scenario.walltime and cannot_requeue)
    )
    if not excused:
        yield f"it did not finish: exit code {_exit_code(trial)}, {last and (str(last.cause), last.reason)}"
