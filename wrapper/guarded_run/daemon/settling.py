"""Completes the records of a run whose job has ended, and decides by the guard's own rules what follows."""

import contextlib
import time
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from guarded_run.causes import Cause
from guarded_run.commands.launch import Correction
from guarded_run.daemon.inquest import FATAL_TO_GUARD, inquest
from guarded_run.daemon.standing import GONE, TOO_OLD
from guarded_run.durations import format_duration
from guarded_run.errors import EXIT_GAVE_UP, EXIT_RUN_AGAIN, UsageError
from guarded_run.judging.findings import Diagnosis
from guarded_run.planning.attempts import enter_diagnosis
from guarded_run.planning.budgets import INTERRUPTIONS
from guarded_run.planning.policy import Plan, Situation, plan_next
from guarded_run.records.folder import RunFolder
from guarded_run.records.lock import FolderLock
from guarded_run.records.markdown import failure_line
from guarded_run.records.notifications import Kind, Notifier
from guarded_run.records.recorder import Recorder
from guarded_run.records.redaction import Redactor
from guarded_run.records.state import RunState
from guarded_run.schedulers.bad_nodes import BadNodes
from guarded_run.schedulers.calls import UnansweredError
from guarded_run.schedulers.mailbox import Announcement
from guarded_run.schedulers.protocol import Changes, SchedulerError
from guarded_run.schedulers.queue import Job, Order, Queue, Sequel, Submission
from guarded_run.settings_sources import load_settings
from guarded_run.summary import HEARTBEAT, Attempt, Outcome, Summary
from guarded_run.supervisor.relaunch import Relauncher

_SILENCE = HEARTBEAT + 5
_BY_DAEMON = "by the daemon"
_NOTIFICATIONS = 20.0


class Case(NamedTuple):
    job: Job
    announcement: Announcement
    has_reported: bool  # the announcement is this job's, or a later one's of the same ticket
    submission: Submission
    queue: Queue
    token: str  # for the job that may follow
    resubmitted_at: float  # when the user last submitted the same script; 0 if not since this one


class Ruling(NamedTuple):
    text: str = ""  # redacted
    order: Order | None = None
    wait: float | None = None  # the guard may be alive: ask again after this long


def settle(case: Case) -> Ruling:
    """After a crash it gives the same result again. It raises what may pass: OSError, SchedulerError."""
    job = case.job
    try:
        with _opened(case.announcement, case.submission, fence=job.cause is Cause.NODE_FAILURE) as recorder:
            if recorder is None:
                return Ruling(f"job {job.id} ended; its run folder is gone, or is another job's now")
            return _Settlement(case, recorder).rule()
    except BlockingIOError:
        return Ruling(f"job {job.id} ended, but its guard is still at work", wait=_SILENCE)
    except UsageError as error:
        return Ruling(f"job {job.id} ended, and is left alone: {error}")


def give_up(announcement: Announcement, submission: Submission, why: str) -> None:
    """For a run that was to continue, and will not."""
    with contextlib.suppress(BlockingIOError, UsageError), _opened(announcement, submission) as recorder:
        if recorder and recorder.summary.outcome == "requeued":
            attempt = recorder.summary.attempts[-1]
            attempt.action, attempt.reason = "stop", why
            _conclude(recorder, submission, "stopped", EXIT_RUN_AGAIN)


@contextlib.contextmanager
def _opened(
    announcement: Announcement, submission: Submission, *, fence: bool = False
) -> Iterator[Recorder | None]:
    """With `fence`, a guard that runs on, on a node that the scheduler has given up, ends its job."""
    folder = RunFolder(Path(announcement.run_dir))

    def own_summary() -> Summary | None:
        try:
            for record in (folder.summary_json, folder.state):
                record.read_bytes()  # a file system that is away is not a damaged record
        except FileNotFoundError:
            return None
        summary = folder.read_summary()
        return summary if summary.guard and summary.guard.pid == announcement.pid else None

    if own_summary() is None:
        yield None
        return
    with contextlib.ExitStack() as stack:
        stack.callback(FolderLock(folder, take_over=fence).release)
        summary, state = own_summary(), RunState.load(folder)
        if state is None:
            raise UsageError(f"{folder.state} is damaged")
        redactor = Redactor(state.command, submission.environ)
        yield Recorder(folder, summary, state, redactor) if summary else None


class _Settlement:
    def __init__(self, case: Case, recorder: Recorder) -> None:
        self._case, self._recorder = case, recorder
        self._summary, self._state = recorder.summary, recorder.state
        # Of a job that is gone, only the run folder knows which in a chain it was.
        self._job = case.job
        if case.job.state == GONE and case.has_reported:
            self._job = replace(case.job, id=self._state.job_id or "")
        self._was_refused = self._state.requeue_refused and self._state.job_id == self._job.id
        self._last_heard = self._summary.updated_at

    def rule(self) -> Ruling:
        summary, job = self._summary, self._job
        last = summary.attempts[-1] if summary.attempts else None
        is_lost = summary.outcome == "running"
        # A guard that still lives has seen the fence by its next heartbeat.
        silence_left = self._last_heard + _SILENCE - time.time()
        if is_lost and job.cause is Cause.NODE_FAILURE and 0 < silence_left < 10 * _SILENCE:
            return Ruling(wait=silence_left)
        if not (is_lost or summary.outcome == "requeued" or self._was_refused):
            return Ruling(f"job {job.id} ended: {summary.outcome}")
        is_unknown = job.state == GONE and not (last and _is_daemons(last, job))
        if summary.outcome == "requeued" and is_unknown and self._case.has_reported:
            return Ruling(f"job {job.id} was requeued, and is {GONE}")
        if last is None or last.job_id != job.id or (is_lost and last.action):
            last = self._unrecorded_attempt()
        if last.ended_by is None:
            written = (part.stat().st_mtime for part in self._recorder.folder.output_parts(last.number))
            last.ended_by, last.ended_at = "lost", max([self._last_heard, *written])
            enter_diagnosis(last, inquest(self._recorder, job, self._case.announcement))
            self._recorder.log("attempt-ended", cause=last.cause, exit_code=None)
        elif job.cause and job.cause is not last.cause and not self._was_refused:
            # The guard could not tell what its signal meant.
            enter_diagnosis(last, Diagnosis(cause=job.cause, headline=f"job {job.id} ended ({job.state})"))
        return self._decide(last)

    def _unrecorded_attempt(self) -> Attempt:
        """The job ended before its guard had begun an attempt. That counts against the budget too."""
        attempts = self._summary.attempts
        command = attempts[-1].command if attempts else self._state.command
        attempts.append(
            Attempt(
                number=len(attempts) + 1,
                command=command,
                job_id=self._job.id,
                started_at=self._last_heard,
                in_startup=True,
            )
        )
        return attempts[-1]

    def _decide(self, attempt: Attempt) -> Ruling:
        order = None
        if Cause.CANCELLED in (attempt.cause, self._job.cause):
            plan = Plan("stop", "it was cancelled")
        elif reason := self._reason_to_leave(attempt):
            plan = Plan("stop", reason)
        else:
            plan, order = self._plan(attempt)
        attempt.action, attempt.reason = plan.action, plan.reason
        outcome: Outcome = "stopped" if attempt.cause in INTERRUPTIONS else "failed"
        code: int | None = self._summary.exit_code if self._was_refused else EXIT_GAVE_UP
        if order:
            outcome, code, attempt.reason = "requeued", EXIT_RUN_AGAIN, f"{_BY_DAEMON} {plan.reason}".strip()
            attempt.corrections = [old for old in attempt.corrections if old.name != "requeue"]
            if order.changed:
                reason = f"requeued {attempt.reason}"
                attempt.corrections.append(Correction(name="requeue", reason=reason, diff=order.changed))
        elif Cause.CANCELLED in (attempt.cause, self._job.cause):
            outcome, code = "cancelled", 143
        elif self._job.lingers:  # its user may yet release it, and the run then goes on
            outcome, code = "stopped", EXIT_RUN_AGAIN
        text = _conclude(self._recorder, self._case.submission, outcome, code)
        return Ruling(f"job {self._job.id}: {text}", order)

    def _reason_to_leave(self, attempt: Attempt) -> str | None:
        job = self._job
        was_asked = self._was_refused or _is_daemons(attempt, job)
        if not (was_asked or job.cause):
            if job.state == GONE:
                return f"the job is {GONE}, so it may have been cancelled"
            if attempt.ended_by != "lost" or attempt.cause not in FATAL_TO_GUARD:
                return f"nothing explains the job's end ({job.state}), and it may have been meant"
        if self._state.settings.observe:
            return "--observe"
        if self._case.resubmitted_at > (attempt.ended_at or self._last_heard):
            return "the same script has been submitted since"
        if time.time() - self._last_heard > TOO_OLD and attempt.job_id == self._state.job_id:
            return f"it ended over {format_duration(TOO_OLD)} ago"
        return None

    def _plan(self, attempt: Attempt) -> tuple[Plan, Order | None]:
        settings, attempts = self._state.settings, self._summary.attempts
        situation = Situation(
            max_restarts=settings.max_restarts,
            max_requeues=settings.max_requeues,
            known_to_resume=settings.resumable or self._known_to_resume(),
            restart_obstacle="its job has ended",
        )
        plan = plan_next(attempts, situation)
        bad_nodes = BadNodes(self._case.queue.cluster())
        suspect = attempt.host if plan.without_node else None
        if suspect and not self._was_refused and suspect not in bad_nodes.current():
            bad_nodes.remember(suspect, self._recorder.redact(f"{attempt.cause}: {attempt.headline}"))
        if plan.action != "requeue":
            return plan, None
        exclude = tuple(
            dict.fromkeys([*([suspect.partition(".")[0]] if suspect else []), *bad_nodes.current()])
        )
        sequel = Sequel(
            after=self._job,
            token=self._case.token,
            run_dir=self._case.announcement.run_dir,
            changes=Changes(exclude=exclude, more_memory=plan.more_memory),
            must_move=bool(suspect) and attempt.cause is not Cause.NODE_FAILURE,
            node_memory=self._case.announcement.node_memory,
        )
        try:
            return plan, self._case.queue.again(self._case.submission, sequel)
        except UnansweredError:
            raise
        except SchedulerError as error:
            return plan_next(attempts, replace(situation, requeue_obstacle=str(error))), None

    def _known_to_resume(self) -> bool:
        state = self._state
        with contextlib.suppress(OSError), contextlib.chdir(state.cwd):
            relauncher = Relauncher(state.command, state.settings, state.history, self._recorder.folder.path)
            relauncher.launch(self._summary.attempts)  # it looks for the checkpoint, as the next guard will
            return relauncher.known_to_resume()
        return False


def _is_daemons(attempt: Attempt, job: Job) -> bool:
    """An earlier daemon had decided on this very job, and was killed before it could note that."""
    return attempt.job_id == job.id and attempt.action == "requeue" and attempt.reason.startswith(_BY_DAEMON)


def _conclude(recorder: Recorder, submission: Submission, outcome: Outcome, exit_code: int | None) -> str:
    summary, attempt = recorder.summary, recorder.summary.attempts[-1]
    summary.outcome, summary.exit_code, summary.verdict = outcome, exit_code, None
    recorder.publish()
    if recorder.write_error:  # without the record, the next job would start with a full budget
        raise OSError(f"cannot write in {recorder.folder.path}: {recorder.write_error}")
    recorder.log("plan", action=attempt.action, reason=attempt.reason)
    recorder.log("finished", outcome=outcome, exit_code=exit_code)
    what = f"requeued {attempt.reason}" if outcome == "requeued" else f"not run again: {attempt.reason}"
    text: str = recorder.redact(f"{failure_line(attempt)}; {what}")
    if outcome != "cancelled":
        _notify(recorder, submission, "requeue" if outcome == "requeued" else "gave-up", text)
    return text


def _notify(recorder: Recorder, submission: Submission, kind: Kind, text: str) -> None:
    """The run folder keeps no addresses, so they are read as the job's guard would have read them."""
    with contextlib.suppress(OSError, UsageError), contextlib.chdir(submission.cwd):
        addresses = load_settings(environ=submission.environ).notify
        settings = replace(recorder.state.settings, notify=addresses)
        if addresses or settings.notify_command:
            notifier = Notifier(settings, Redactor(recorder.state.command, submission.environ, addresses))
            notifier.send(kind, f"guarded-run {recorder.summary.run_id}: {kind}", text, recorder.redacted())
            notifier.close(_NOTIFICATIONS)
