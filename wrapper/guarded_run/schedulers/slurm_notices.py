"""The line that Slurm writes into a job's log as it ends the job: the only witness without `scontrol`."""

import os
import re
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from guarded_run.causes import Cause
from guarded_run.schedulers.protocol import Interruption

_TAIL = 64 * 1024
# Slurm requeues after the last three, unless the job forbids it.
_REASONS = {
    b"TIME LIMIT": Interruption(Cause.WALLTIME),
    b"JOB REQUEUE": Interruption(Cause.PREEMPTED, comes_back=True),
    b"PREEMPTION": Interruption(Cause.PREEMPTED, comes_back=True),
    b"NODE FAILURE": Interruption(Cause.NODE_FAILURE, comes_back=True),
}


class Notices:
    """Reads only what is written from now on: the log may hold the notices of earlier runs."""

    def __init__(self, job_id: str, logs: Iterable[Path]) -> None:
        self._job_id = job_id
        self._starts = {log: log.stat().st_size for log in logs}

    def reason(self) -> Interruption | None:
        pattern = rf"\*\*\* JOB {re.escape(self._job_id)} ON \S+ CANCELLED AT \S+ DUE TO ([A-Z ]*[A-Z])"
        for log, start in self._starts.items():
            with suppress(OSError), log.open("rb") as file:
                file.seek(max(start, file.seek(0, os.SEEK_END) - _TAIL))
                if match := re.search(pattern.encode(), file.read(_TAIL)):
                    return _REASONS.get(match[1])
        return None
