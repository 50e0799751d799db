"""Drives the stall judge from a record, on a virtual clock."""

from collections.abc import Iterable, Iterator
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from guarded_run.causes import Cause
from guarded_run.judging.account import Account
from guarded_run.judging.findings import Signs
from guarded_run.judging.samples import Sample
from guarded_run.judging.stalls import Limits, StallJudge
from guarded_run.judging.verdicts import Learned, State, Verdict

_TICK = 1.0
_UNREMARKABLE = 60.0  # only a --stall-timeout acts on a shorter pause of an unseen job
_TICKS_IN_A_PAUSE = 100  # later ones grow, so that a gap of years costs no more than one of hours


class Replayed(Struct, frozen=True):
    at: float
    action: str
    cause: Cause
    state: State
    reason: str
    rank: int | None
    host: str | None
    attempt: int


class Event(Struct):
    """What a row of events.jsonl holds for the judge."""

    event: str
    attempt: int | None = None
    at: float = 0.0
    limits: Limits | None = None
    signs: Signs | None = None
    sample: Sample | None = None


def _noted(at: float, verdict: Verdict, attempt: int = 1) -> Replayed:
    return Replayed(
        round(at, 2),
        verdict.action,
        verdict.cause,
        verdict.state,
        verdict.reason,
        verdict.rank,
        verdict.host,
        attempt,
    )


def replay_trace(rows: Iterable[tuple[float, bytes]], account: Account, limits: Limits) -> Iterator[Replayed]:
    """A trace holds output alone, so the job is unseen throughout. The replay ends at a kill."""
    judge, now, signs = StallJudge(limits, Learned()), 0.0, Signs()
    for at, line in rows:
        signs = account.signs() if now < at else signs
        while now < at:
            verdict = judge.judge(now, signs, None)
            if verdict.action != "none":
                yield _noted(now, verdict)
            if verdict.action == "kill":
                return
            paused_at = signs.advanced_at or 0.0
            step = max(_TICK, (now - paused_at) / _TICKS_IN_A_PAUSE, _UNREMARKABLE - (now - paused_at))
            timeout_left = limits.stall_timeout and paused_at + limits.stall_timeout - now
            now = min(
                at, now + min(left + 1e-3 for left in (step, verdict.seconds_left, timeout_left) if left)
            )
        account.feed(None, line, at)


def replay_run(events: Iterable[Event], chosen: dict[str, Any]) -> Iterator[Replayed]:
    """`chosen` holds limits to try in place of the recorded ones."""
    learned = Learned()
    judge: StallJudge | None = None
    for event in events:
        if event.event == "attempt-started":
            judge = StallJudge(replace(event.limits or Limits(), **chosen), learned)
        elif judge and event.event == "limits" and event.limits:
            judge.limits = replace(event.limits, **chosen)
        elif judge and event.event == "look" and event.signs:
            verdict = judge.judge(event.at, event.signs, event.sample)
            if verdict.action != "none":
                yield _noted(event.at, verdict, event.attempt or 1)
            if verdict.action == "kill":
                judge = None
