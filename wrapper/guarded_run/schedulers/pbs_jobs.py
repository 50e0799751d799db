"""PBS's records of jobs, from `qstat -f -F json`."""

import calendar
import json
import math
import re
import time
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import msgspec
from msgspec import Struct, field

from guarded_run.causes import Cause
from guarded_run.schedulers.calls import call
from guarded_run.schedulers.protocol import SchedulerError

TOKEN_VARIABLE = "GUARDED_RUN_TICKET"
JOB_ID = re.compile(r"([0-9]+)(?:\[([0-9]*)\])?(\.[\w.@-]+)?")

_Found = TypeVar("_Found")

_FINISHED, _UNKNOWN = 35, 153  # qstat's exit codes; it still prints the jobs that it knows
_BEING_RERUN = range(60, 64)
_TERMINATED = 91
_CAUSES = {
    -29: Cause.WALLTIME,
    -28: Cause.WALLTIME,  # CPU time
    -27: Cause.HOST_OOM,
    -26: Cause.HOST_OOM,  # virtual memory
    -20: Cause.NODE_FAILURE,  # the first node was lost
    -14: Cause.NODE_FAILURE,  # another was
    -4: Cause.NODE_FAILURE,  # its node started anew
}


class PbsJob(Struct, frozen=True, kw_only=True):
    state: str = field(name="job_state", default="")
    substate: int = 0
    comment: str = ""
    stime: str = ""
    run_count: int = 1
    exit_status: int | None = field(name="Exit_status", default=None)
    exec_host: str = ""
    resources: dict[str, Any] = field(name="Resource_List", default={})
    variables: dict[str, Any] = field(name="Variable_List", default={})
    submit_arguments: str = field(name="Submit_arguments", default="")

    @property
    def started_at(self) -> float | None:
        try:
            return calendar.timegm(time.strptime(self.stime, "%a %b %d %H:%M:%S %Y"))
        except ValueError:
            return None

    @property
    def deadline(self) -> float | None:
        """Not from `resources_used`, which is missing at first and lags later."""
        walltime = str(self.resources.get("walltime", ""))
        if self.started_at is None or not re.fullmatch(r"[0-9]{1,9}(:[0-9]{1,9}){0,2}", walltime):
            return None
        return self.started_at + sum(int(n) * 60**i for i, n in enumerate(reversed(walltime.split(":"))))

    @property
    def hosts(self) -> list[str]:
        """One for each chunk."""
        return [chunk.partition("/")[0] for chunk in self.exec_host.split("+") if chunk]

    def submitted_variables(self, present: Mapping[str, str]) -> dict[str, str]:
        """qstat prints 007 as 7, rounds long numbers and leaves escapes in. `present` spells them right."""
        variables = {}
        for name, printed in self.variables.items():
            value, own = re.sub(r"""\\(["',\\])""", r"\1", str(printed)), present.get(name)
            variables[name] = own if own is not None and _is_spelling_of(own, value) else value
        return variables

    @property
    def deleted(self) -> bool:
        return self.substate == _TERMINATED or bool(re.search(r"\bterminated(?: by \S+)?$", self.comment))

    @property
    def being_rerun(self) -> bool:
        return self.substate in _BEING_RERUN

    @property
    def ended(self) -> bool:
        return self.state in ("F", "X")

    @property
    def cause(self) -> Cause | None:
        """Why PBS ended it, if it did."""
        return Cause.CANCELLED if self.deleted else _CAUSES.get(self.exit_status or 0)


def _is_spelling_of(own: str, printed: str) -> bool:
    try:
        return math.isclose(float(own), float(printed), rel_tol=1e-12)
    except ValueError:
        return own.lower() == printed.lower()


def qstat(environ: Mapping[str, str], *words: str, tries: int = 3, timeout: float = 20) -> dict[str, PbsJob]:
    # It prints times without a zone, in that of its caller.
    env = {**environ, "TZ": "UTC0"}
    argv = ["qstat", "-f", "-F", "json", *words]
    return parse_jobs(call(argv, env=env, tries=tries, timeout=timeout, ok=(0, _FINISHED, _UNKNOWN)))


def with_history(look_up: Callable[..., _Found]) -> _Found:
    """`look_up("-x")` finds finished jobs too. A server that keeps none refuses, often with exit code 0."""
    try:
        if found := look_up("-x"):
            return found
    except SchedulerError as error:
        if "history" not in str(error):
            raise
    return look_up()


def parse_jobs(text: str) -> dict[str, PbsJob]:
    try:
        # Whatever looks like a number is printed bare, be it a job's name or a learning rate of 1.0e-4.
        answer = json.loads(text or "{}", parse_int=str, parse_float=str, strict=False)
        return msgspec.convert(answer.get("Jobs", {}), dict[str, PbsJob], strict=False)
    except (ValueError, AttributeError, RecursionError) as error:
        raise SchedulerError(f"qstat's answer cannot be read: {error}") from None
