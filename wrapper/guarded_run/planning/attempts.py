"""Enters what was seen into an attempt's record."""

from guarded_run.judging.findings import Diagnosis, Progress
from guarded_run.summary import Attempt


def enter_progress(attempt: Attempt, progress: Progress, clock_start: float) -> None:
    """`clock_start` is the epoch time at which the clock of `progress` read zero."""
    attempt.first_step, attempt.last_step = progress.first_step, progress.step
    attempt.total_steps, attempt.global_steps = progress.total, progress.is_global
    attempt.loss, attempt.rate = progress.loss, progress.rate
    attempt.checkpointed |= progress.checkpoints > 0
    attempt.said_resumed = progress.says_resumed
    attempt.checkpoint_step = progress.checkpoint_step
    if progress.first_step_at is not None and progress.last_step_at is not None:
        attempt.first_step_at = attempt.first_step_at or clock_start + progress.first_step_at
        attempt.last_step_at = clock_start + progress.last_step_at
        attempt.stepped_for = progress.last_step_at - progress.first_step_at


def enter_diagnosis(attempt: Attempt, diagnosis: Diagnosis) -> None:
    attempt.cause, attempt.headline, attempt.signature = (
        diagnosis.cause,
        diagnosis.headline,
        diagnosis.signature,
    )
    attempt.rank, attempt.host = diagnosis.rank, diagnosis.host
    attempt.evidence, attempt.errors = list(diagnosis.evidence), list(diagnosis.groups)
    attempt.advice = list(diagnosis.advice)
