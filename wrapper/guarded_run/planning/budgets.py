"""What a run has spent. It is derived from the attempts, so it carries across requeues by itself."""

from collections.abc import Sequence
from itertools import pairwise

from guarded_run.causes import Cause
from guarded_run.planning.resuming import got_further, stepping_time
from guarded_run.summary import Attempt

INTERRUPTIONS = frozenset({Cause.WALLTIME, Cause.PREEMPTED})
SUSTAINED_PROGRESS = 1800.0
MOST_CONTINUATIONS = 500


class Spent:
    """`attempts[-1]` has just ended, and has no action yet."""

    def __init__(self, attempts: Sequence[Attempt]) -> None:
        self.restarts = self.requeues = self.continuations = 0
        self.failures: list[Attempt] = []  # earlier ones, since the budgets were last refilled
        self.is_continuation = False  # the last attempt was interrupted, and had advanced the checkpoint
        for before, attempt in pairwise([None, *attempts]):
            assert attempt is not None
            further = got_further(attempt, before) if before else attempt.last_step is not None
            if further and stepping_time(attempt) >= SUSTAINED_PROGRESS:
                self.restarts = self.requeues = 0
                self.failures.clear()
            self.is_continuation = attempt.cause in INTERRUPTIONS and (attempt.checkpointed or further)
            if attempt is attempts[-1]:
                break
            if self.is_continuation:
                self.continuations += 1
                continue
            self.failures.append(attempt)
            self.restarts += attempt.action == "restart"
            self.requeues += attempt.action == "requeue"
