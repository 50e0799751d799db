"""Where a run's time went."""

import math
from itertools import pairwise
from typing import Literal

from msgspec import Struct

from guarded_run.summary import Attempt
from guarded_run.views.runs import Run
from guarded_run.views.story import is_fault

Phase = Literal["training", "redone", "startup", "detection", "ending", "waiting", "uncounted"]

NAMES: dict[Phase, str] = {
    "training": "Training",
    "redone": "Redone work",
    "startup": "Start-up",
    "detection": "Detection",
    "ending": "After the last step",
    "waiting": "Between attempts",
    "uncounted": "Running, with no steps seen",
}


class Span(Struct, frozen=True):
    phase: Phase
    start: float
    end: float
    attempt: int


def spans(run: Run) -> list[Span]:
    """They cover the run from its first attempt's start, in order."""
    attempts = run.summary.attempts
    has_steps = any(attempt.first_step_at for attempt in attempts)
    found = []
    for attempt, redone_from in zip(attempts, _redone_from(attempts), strict=True):
        start, end = attempt.started_at, run.end_of(attempt)
        if attempt.first_step_at is None:
            found.append(Span("startup" if has_steps else "uncounted", start, end, attempt.number))
            continue
        first = min(max(attempt.first_step_at, start), end)
        last = min(max(attempt.last_step_at or first, first), end)
        kept = first + (last - first) * _share_kept(attempt, redone_from)
        tail: Phase = (
            "training" if attempt.ended_at is None else "detection" if is_fault(attempt) else "ending"
        )
        phases: tuple[Phase, ...] = "startup", "training", "redone", tail
        edges = pairwise((start, first, kept, last, end))
        found += [Span(phase, *edge, attempt.number) for phase, edge in zip(phases, edges, strict=True)]
    found += [Span("waiting", run.end_of(a), b.started_at, a.number) for a, b in pairwise(attempts)]
    return sorted((span for span in found if span.end > span.start), key=lambda span: span.start)


def _redone_from(attempts: list[Attempt]) -> list[float]:
    """For each attempt, the lowest step at which a later one began."""
    lowest, found = math.inf, []
    for attempt in reversed(attempts):
        found.append(lowest)
        if attempt.global_steps and attempt.first_step is not None:
            lowest = min(lowest, attempt.first_step)
    return found[::-1]


def _share_kept(attempt: Attempt, redone_from: float) -> float:
    """Steps of a counter that starts over each epoch cannot be compared, and count as kept."""
    first, last = attempt.first_step, attempt.last_step
    if not attempt.global_steps or first is None or last is None or last < first:
        return 1.0
    return min(max((redone_from - first) / (last - first + 1), 0.0), 1.0)


def totals(found: list[Span]) -> dict[Phase, float]:
    seconds = dict.fromkeys(NAMES, 0.0)
    for span in found:
        seconds[span.phase] += span.end - span.start
    return {phase: total for phase, total in seconds.items() if total >= 0.05}
