"""When to stop before a deadline."""

from collections import deque
from itertools import pairwise
from typing import Literal

from guarded_run.judging.findings import Progress


def default_margin(limit: float) -> float:
    """A tenth of the limit, between 30 s and 10 min, but never most of a very short one."""
    return min(max(limit / 10, 30), 600, limit / 2)


class StopTimer:
    """One for each attempt. `now` is on the clock of `progress`."""

    def __init__(self, *, saves_on_signal: bool) -> None:
        self._saves_on_signal = saves_on_signal
        self._saves: deque[float] = deque(maxlen=5)

    def decide(
        self, now: float, left: float, margin: float, progress: Progress, *, can_continue: bool
    ) -> Literal["run", "finishing", "stop", "overrun"]:
        """`overrun`: it will not finish and could not continue later, so it runs for as long as it may."""
        if progress.checkpoint_at is not None and progress.checkpoint_at not in self._saves:
            self._saves.append(progress.checkpoint_at)
        if _time_to_finish(progress) < left - margin / 4 or _is_wrapping_up(progress):
            return "finishing" if left <= margin else "run"
        if not can_continue:
            return "overrun" if left <= margin else "run"
        return "stop" if left <= margin or self._after_last_save(now, left - margin, progress) else "run"

    def _after_last_save(self, now: float, until_margin: float, progress: Progress) -> bool:
        """Steps after the last checkpoint that fits would be done again anyway."""
        if self._saves_on_signal or len(self._saves) < 3:
            return False
        # A step after the announcement shows that the save is over.
        if progress.last_step_at is None or progress.last_step_at <= self._saves[-1]:
            return False
        gaps = sorted(later - earlier for earlier, later in pairwise(self._saves))
        is_regular = gaps[-1] < 1.5 * gaps[0]
        # Without a total, the job may be about to finish.
        return is_regular and progress.total is not None and self._saves[-1] + gaps[0] > now + until_margin


def _time_to_finish(progress: Progress) -> float:
    if not (progress.is_global and progress.total and progress.rate and progress.step is not None):
        return float("inf")
    return (progress.total - progress.step) / progress.rate


def _is_wrapping_up(progress: Progress) -> bool:
    return progress.finished or (
        progress.is_global and bool(progress.total) and progress.step == progress.total
    )
