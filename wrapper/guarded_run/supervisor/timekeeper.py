"""Ends an attempt in good time before its allocation ends."""

import contextlib

import anyio

from guarded_run.causes import Cause
from guarded_run.judging.findings import Progress
from guarded_run.planning.walltime import StopTimer
from guarded_run.supervisor.ending import Ending
from guarded_run.supervisor.run import Run

_CONFIRMATION = 1.0


class Timekeeper:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._timer = StopTimer(saves_on_signal=run.settings.checkpoint_signal is not None)
        self._has_confirmed = False
        self.cleanup_is_due = False  # beside a job that is left to run into its limit

    def requested_stop(self) -> Ending | None:
        run = self._run
        if run.scheduler.job_id is not None or run.settings.walltime:
            with contextlib.suppress(OSError):
                run.recorder.folder.requeue_request.unlink()
                return Ending("guard", Cause.PREEMPTED, "a requeue was asked for")
        return None

    async def due_stop(self, now: float, progress: Progress) -> Ending | None:
        if self._due_stop(now, progress) is None:
            return None
        if not self._has_confirmed:  # a suspension or an administrator may have moved the deadline
            with anyio.move_on_after(_CONFIRMATION):
                await self._run.deadline.refresh()
        ending = self._due_stop(now, progress)
        self._has_confirmed = ending is not None
        return ending

    def _due_stop(self, now: float, progress: Progress) -> Ending | None:
        run, deadline = self._run, self._run.deadline
        if deadline.epoch is None:
            return None
        has_saved = bool(progress.checkpoints or run.settings.checkpoint_signal)
        left, margin = deadline.left(), deadline.margin
        if not has_saved and left <= margin:
            has_saved = bool(run.relauncher.has_checkpoint())
        can_continue = run.resumes() or (has_saved and run.safe_to_rerun())
        if deadline.is_enforced_by_scheduler and run.requeue_obstacle(planned=True):
            can_continue = False
        decision = self._timer.decide(now, left, margin, progress, can_continue=can_continue)
        if deadline.allocation.preempted and can_continue and decision != "finishing":
            return Ending("guard", Cause.PREEMPTED, "the scheduler wants the nodes back")
        # Nobody else enforces a --walltime.
        is_last_call = not deadline.is_enforced_by_scheduler and left < min(margin / 4, 5)
        if decision == "stop" or is_last_call:
            return Ending("guard", Cause.WALLTIME, "the time limit is near")
        if decision == "finishing":  # it should have ended by now
            self.cleanup_is_due = deadline.is_enforced_by_scheduler and left < margin / 5
        elif decision == "overrun":
            run.announcer.note(
                "the time limit is near; the job is left to run, as it could not continue later"
            )
            self.cleanup_is_due = deadline.is_enforced_by_scheduler and deadline.grace_left() == 0
        return None
