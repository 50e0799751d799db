"""Why an attempt is being ended."""

from typing import Literal

from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.judging.verdicts import Verdict
from guarded_run.process.grace import FAILED, Grace


class Ending(Struct, frozen=True):
    by: Literal["job", "guard", "signal"]
    cause: Cause | None = None  # None: the output tells
    headline: str = ""
    grace: Grace = FAILED
    verdict: Verdict | None = None
    host: str | None = None
    rank: int | None = None
    exit_code: int | None = None  # of a command on another node
