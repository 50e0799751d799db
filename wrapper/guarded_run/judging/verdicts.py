"""The stall judge's answers, and what it keeps between attempts."""

from typing import Literal

from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.judging.findings import Group

State = Literal["progressing", "working", "broken", "deadlocked", "idle", "unseen"]


class Verdict(Struct, frozen=True, kw_only=True):
    state: State = "progressing"
    action: Literal["none", "warn", "kill"] = "none"  # "warn" comes once for each thing worth saying
    reason: str = ""  # one line for people
    seconds_left: float | None = None  # until the kill, if nothing changes
    cause: Cause = Cause.STALL
    rank: int | None = None
    host: str | None = None
    stacks: tuple[Group, ...] = ()


class Learned(Struct, kw_only=True):
    """Limits grow with the pauses that a run has outlived, and with each kill."""

    longest_pause: dict[str, float] = {}
    kills: dict[str, int] = {}
