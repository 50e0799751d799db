"""Keeps an attempt's record in step with its progress, and watches that progress for trouble."""

import time

from guarded_run.causes import Cause
from guarded_run.judging.findings import Progress
from guarded_run.planning.attempts import enter_progress
from guarded_run.planning.resuming import LITTLE_TO_LOSE, Resumption, work_at_stake
from guarded_run.process.grace import AT_ONCE
from guarded_run.summary import HEARTBEAT, Attempt
from guarded_run.supervisor.clock import AttemptClock
from guarded_run.supervisor.ending import Ending
from guarded_run.supervisor.run import Run

_NON_FINITE_LOSSES = 5
_RESUME_NOTE_AFTER = 60.0
_PUBLISH_EVERY = 1.0
_PUBLISH_SHARE = 0.0005  # of a core


class Tracker:
    def __init__(self, run: Run, attempt: Attempt, clock: AttemptClock) -> None:
        self._run, self._attempt, self._clock = run, attempt, clock
        earlier = run.attempts[:-1]
        self._resumption = Resumption(earlier, run.relauncher.has_checkpoint() if earlier else None)
        self._checkpoints = 0
        self._logged_at = self._publish_at = self._published_at = float("-inf")
        self._logged_step: int | None = None
        self._published: tuple[object, ...] = (None,)
        self._warned_of_nan = False

    @property
    def awaits_first_step(self) -> bool:
        """A job that starts over must be stopped before it can save."""
        return self._resumption.checkpoint_at_risk and self._attempt.first_step is None

    def trouble(self, progress: Progress) -> Ending | None:
        if self._resumption.started_over(progress):
            headline = f"it started over at step {progress.first_step}, and would overwrite its checkpoint"
            return Ending("guard", Cause.DID_NOT_RESUME, headline, AT_ONCE)  # a TERM handler might save
        if progress.non_finite_losses >= _NON_FINITE_LOSSES and not self._warned_of_nan:
            self._warned_of_nan = True
            headline = f"the loss was not finite {progress.non_finite_losses} times in a row"
            if self._run.settings.stop_on_nan:
                return Ending("guard", Cause.NUMERICS, headline)
            self._run.announcer.warn(f"{headline}; --stop-on-nan would stop the job")
        return None

    def update(self, progress: Progress, *, final: bool = False) -> None:
        attempt, recorder, now = self._attempt, self._run.recorder, self._clock.now()
        if progress.step != attempt.last_step:
            self._run.interruptions.job_advanced()
        enter_progress(attempt, progress, self._clock.epoch_of_zero())
        attempt.resumed = self._resumption.continued(progress)
        if progress.checkpoints > self._checkpoints:
            self._checkpoints = progress.checkpoints
            recorder.log("checkpoint", step=progress.checkpoint_step)
        if progress.step != self._logged_step and (final or now - self._logged_at >= min(now / 200, 300)):
            self._logged_at, self._logged_step = now, progress.step
            recorder.log(
                "progress", step=progress.step, total=progress.total, loss=progress.loss, rate=progress.rate
            )

    def keep_current(self, progress: Progress) -> None:
        run, now = self._run, time.monotonic()
        summary = run.recorder.summary
        state = summary.verdict.state if summary.verdict else None
        news = state, len(summary.notes), run.deadline.allocation.deadline
        shown = news, progress.step, progress.checkpoints
        is_due = news != self._published[0] or (shown != self._published and now >= self._publish_at)
        if not is_due and now - self._published_at < HEARTBEAT:
            return
        self._note_if_unprotected(progress)
        summary.deadline = run.deadline.epoch
        began = time.thread_time()
        run.recorder.publish(with_state=False)
        self._published, self._published_at = shown, now
        self._publish_at = now + max((time.thread_time() - began) / _PUBLISH_SHARE, _PUBLISH_EVERY)
        step = "" if progress.step is None else f", step {progress.step}"
        run.announcer.service.status(f"attempt {self._attempt.number}{step}: {state}")

    def _note_if_unprotected(self, progress: Progress) -> None:
        at_stake = work_at_stake(self._run.attempts, time.time())
        to_come = (
            (progress.total - (progress.step or 0)) / progress.rate if progress.total and progress.rate else 0
        )
        is_long = at_stake > _RESUME_NOTE_AFTER or (at_stake > 5 and to_come > LITTLE_TO_LOSE)
        if (
            is_long
            and progress.step is not None
            and not self._run.settings.observe
            and not self._run.resumes()
        ):
            reason = f"{self._run.relauncher.why_not_resumable()} (if it does resume, add --resumable)"
            self._run.announcer.note(f"after 10 minutes of steps a failure will not be retried: {reason}")
