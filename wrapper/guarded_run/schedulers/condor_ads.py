"""HTCondor's ads as `Name = expression` lines, and the expressions that guarded-run adds to them."""

import math
import os
import re
from collections.abc import Sequence
from pathlib import Path

from guarded_run.causes import Cause
from guarded_run.errors import EXIT_RUN_AGAIN
from guarded_run.schedulers.protocol import SchedulerError

REMOVED, COMPLETED, HELD = 3, 4, 5  # values of JobStatus

_OVER_MEMORY = 102  # a hold's subcode; its code differs from site to site
_OVER_TIME = (46, 47)  # the hold codes of allowed_job_duration and allowed_execute_duration

_HOST = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]*")
_LARGEST_FILE = 4 << 20


class Ad:
    """Only literals and their products are read: any other expression counts as unknown."""

    def __init__(self, text: str) -> None:
        pairs = (line.partition("=") for line in text.split("\n"))
        self._expressions = {name.strip().lower(): value.strip() for name, equals, value in pairs if equals}

    @classmethod
    def read(cls, path: str) -> "Ad":
        """Empty where the file cannot be read, as in some containers."""
        try:
            with Path(path).open("rb") as file:
                return cls(os.fsdecode(file.read(_LARGEST_FILE)))
        except OSError:
            return cls("")

    def expression(self, name: str) -> str:
        return self._expressions.get(name.lower(), "")

    def number(self, name: str) -> int | None:
        factors = re.sub(r'[()" ]', "", self.expression(name)).split("*", 8)  # people write 60 * 60 * 24
        if all(re.fullmatch(r"-?[0-9]{1,18}(\.[0-9]*)?", factor) for factor in factors):
            return int(math.prod(map(float, factors)))
        return None

    def text(self, name: str) -> str | None:
        match = re.fullmatch(r'"((?:[^"\\]|\\.)*)"', self.expression(name))
        return re.sub(r'\\(["\\])', r"\1", match[1]) if match else None

    def is_true(self, name: str) -> bool:
        return self.expression(name).lower() == "true"

    def files(self, name: str) -> list[str] | None:
        listed = self.text(name)
        return None if listed is None else [path.strip() for path in listed.split(",") if path.strip()]

    @property
    def cause(self) -> Cause | None:
        """Why a job was taken off its machine, as far as the queue tells."""
        if self.number("JobStatus") != HELD:
            return Cause.CANCELLED if self.number("JobStatus") == REMOVED else None
        if self.number("HoldReasonSubCode") == _OVER_MEMORY:
            return Cause.HOST_OOM
        return Cause.WALLTIME if self.number("HoldReasonCode") in _OVER_TIME else None

    @property
    def reruns_on_75(self) -> bool:
        policy = self.expression("OnExitRemove")
        if re.search(rf"(?i)ExitCode\s*(?:=!=|!=|isnt)\s*{EXIT_RUN_AGAIN}\b", policy):
            return True
        retries_left = (self.number("JobMaxRetries") or 0) > (self.number("NumJobCompletions") or 0)
        return retries_left and "JobMaxRetries" in policy and not re.search(rf"\b{EXIT_RUN_AGAIN}\b", policy)


def avoiding(hosts: Sequence[str]) -> str:
    """A requirement. A host name may lack the domain that the machine's ad has."""
    names = ",".join(host for host in dict.fromkeys(hosts) if _HOST.fullmatch(host))
    spellings = ("TARGET.Machine", 'split(TARGET.Machine, ".")[0]')
    return " && ".join(f'!stringListIMember({machine}, "{names}")' for machine in spellings)


def more_memory(present: int | None, most: int | None) -> int:
    """Twice the MiB, but no more than such a machine has: else the job would be idle for ever."""
    if not present or not most:
        raise SchedulerError("HTCondor does not say how much memory the job has")
    if present >= most:
        raise SchedulerError(f"the job already has all the memory of its machine, {most} MiB")
    return min(2 * present, most)
