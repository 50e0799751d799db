"""Whether running a command again is safe, and whether it did continue where it had left off."""

from collections.abc import Sequence

from guarded_run.judging.findings import Progress
from guarded_run.summary import Attempt

LITTLE_TO_LOSE = 600.0
NOT_KNOWN_TO_RESUME = "the command is not known to continue from a checkpoint (if it does, add --resumable)"


def stepping_time(attempt: Attempt) -> float:
    if attempt.stepped_for is not None:
        return attempt.stepped_for
    if attempt.first_step_at is None or attempt.last_step_at is None:
        return 0.0
    span = attempt.last_step_at - attempt.first_step_at
    if not attempt.first_step:
        return span
    # The first step was work too, and where a step is an epoch it may be most of it.
    later_steps = (attempt.last_step or 0) - attempt.first_step
    until_first = attempt.first_step_at - attempt.started_at
    return span + (
        min(span / later_steps, until_first) if later_steps > 0 else until_first * attempt.checkpointed
    )


def work_at_stake(attempts: Sequence[Attempt], now: float) -> float:
    """Seconds of steps; of run time, where no counter is recognised."""
    if any(attempt.first_step_at is not None for attempt in attempts):
        return sum(map(stepping_time, attempts))
    return sum(
        (attempt.ended_at or now) - attempt.started_at for attempt in attempts if not attempt.in_startup
    )


def resumes(attempts: Sequence[Attempt], declared: bool) -> bool:
    """`declared`: the user or a framework's profile says so."""
    return declared or any(attempt.resumed for attempt in attempts)


def safe_to_rerun(attempts: Sequence[Attempt], declared: bool, now: float) -> bool:
    return resumes(attempts, declared) or work_at_stake(attempts, now) < LITTLE_TO_LOSE


def left_early(attempt: Attempt) -> bool:
    # An epoch's last batches go unprinted: up to half of them, if every Nth is.
    total, share = attempt.total_steps or 0, 0.9 if attempt.global_steps else 0.5
    return (attempt.last_step or 0) < min(share * total, total - 1)


def nothing_to_gain(attempts: Sequence[Attempt], declared: bool, now: float) -> bool:
    """Whether a command that has succeeded could only overwrite its results by running again.

    Some scripts train in instalments: they exit 0 short of their total, and requeue the job.
    """
    if not attempts or left_early(attempts[-1]):
        return False
    last = attempts[-1]
    at_last_step = last.global_steps and last.total_steps is not None and last.total_steps == last.last_step
    is_trained = at_last_step and (last.checkpointed or last.loss is not None)
    return is_trained or not safe_to_rerun(attempts, declared, now)


def got_further(attempt: Attempt, earlier: Attempt) -> bool:
    if attempt.last_step is None or earlier.last_step is None:
        return attempt.checkpointed or attempt.last_step is not None
    if attempt.checkpointed and attempt.resumed and not attempt.global_steps:
        return True
    # The rank that prints may be a step ahead of the one that fails, and a bar is drawn only now and then.
    slack = max(1.0, (attempt.rate or 0) * 0.2) if attempt.signature == earlier.signature else 0
    return attempt.last_step > earlier.last_step + slack


class Resumption:
    """Compares the first steps of an attempt with those before it."""

    def __init__(self, earlier: Sequence[Attempt], has_checkpoint: bool | None) -> None:
        counted = [attempt for attempt in earlier if attempt.first_step is not None and attempt.global_steps]
        self._origin = counted[0].first_step if counted else None
        self._always_loads = bool(counted) and counted[0].said_resumed  # as a base model is loaded
        self._total = counted[-1].total_steps if counted else None
        self._reached = max((attempt.last_step or 0 for attempt in counted), default=0)
        self._saved_step = next((a.checkpoint_step for a in reversed(earlier) if a.checkpoint_step), None)
        announced = any(attempt.checkpointed for attempt in earlier)
        self.checkpoint_at_risk = bool(counted) and (announced if has_checkpoint is None else has_checkpoint)

    def _is_near_origin(self, step: int) -> bool:
        origin = self._origin or 0
        return step - origin <= 0.02 * max((self._saved_step or self._reached) - origin, 0)

    def started_over(self, progress: Progress) -> bool:
        if not self.checkpoint_at_risk or progress.first_step is None or not progress.is_global:
            return False
        if progress.total != self._total:  # a bar over the steps that remain
            return False
        if progress.says_resumed and not progress.resumed_from and not self._always_loads:
            return False  # it counts the steps of each start
        begin = max(progress.first_step, progress.resumed_from or 0)
        return begin < (self._saved_step or self._reached) and self._is_near_origin(begin)

    def continued(self, progress: Progress) -> bool:
        if progress.first_step is None:
            return False
        if progress.resumed_from:
            return not self.started_over(progress)
        if self._origin is None or not progress.is_global or self._is_near_origin(progress.first_step):
            return False
        return progress.first_step >= (self._saved_step or self._reached / 2)
