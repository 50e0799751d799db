"""The allocation and its end."""

import contextlib
import time

import anyio

from guarded_run.planning.walltime import default_margin
from guarded_run.schedulers.protocol import Allocation, Scheduler, SchedulerError
from guarded_run.settings import Settings


def _now() -> float:
    return time.clock_gettime(time.CLOCK_BOOTTIME)  # never set back or forward, and runs during a suspend


class Deadline:
    def __init__(self, scheduler: Scheduler, settings: Settings) -> None:
        self._scheduler = scheduler
        self._settings = settings
        self._started = _now()
        self._epoch_offset = time.time() - self._started
        self.allocation = Allocation()

    async def refresh(self) -> None:
        """A scheduler that does not answer leaves what was known."""
        if self._scheduler.job_id is not None:
            with contextlib.suppress(SchedulerError):
                self.allocation = await anyio.to_thread.run_sync(
                    self._scheduler.allocation, abandon_on_cancel=True
                )
                self._epoch_offset = time.time() - _now()

    async def follow(self) -> None:
        while self._scheduler.job_id is not None:
            await anyio.sleep(self.allocation.look_again_in)
            await self.refresh()

    @property
    def _ours(self) -> float:
        return self._started + (self._settings.walltime or float("inf"))

    @property
    def _schedulers(self) -> float:
        return (self.allocation.deadline or float("inf")) - self._epoch_offset

    @property
    def is_enforced_by_scheduler(self) -> bool:
        return self._schedulers <= self._ours

    def left(self) -> float:
        """Seconds; infinite without a deadline."""
        return min(self._ours, self._schedulers) - _now()

    @property
    def epoch(self) -> float | None:
        end = min(self._ours, self._schedulers)
        return end + self._epoch_offset if end < float("inf") else None

    @property
    def margin(self) -> float:
        began = self._started
        if self.is_enforced_by_scheduler and self.allocation.started_at:
            began = self.allocation.started_at - self._epoch_offset
        limit = max(min(self._ours, self._schedulers) - began, 0)
        wanted = self._settings.cleanup_margin
        return wanted if wanted and wanted < limit else default_margin(limit)

    def grace_left(self) -> float:
        """What the job may use of the margin. The rest is for clean-up, the summary and the requeue."""
        reserve = self.margin * 0.4 if self._settings.cleanup else min(self.margin * 0.25, 20)
        return max(min(self.left(), self.margin) - reserve, 0)
