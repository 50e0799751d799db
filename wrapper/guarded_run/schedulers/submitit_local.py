"""submitit's local executor, which runs a job again when a task exits with a code of its own."""

from collections.abc import Mapping
from pathlib import Path

from guarded_run.causes import Cause
from guarded_run.schedulers.local import Local
from guarded_run.schedulers.protocol import Changes

# Set by the checkpointables, which turn exit code 75 into submitit's.
RESTARTS_VARIABLE = "SUBMITIT_GUARDED_RESTARTS"
_MOST_RUNS = 6


class SubmititLocal(Local):
    name = "submitit-local"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self.job_id = environ["SUBMITIT_LOCAL_JOB_ID"]
        self.restarts = int(environ[RESTARTS_VARIABLE])

    def run_id(self) -> str:
        return f"submitit-{self.job_id}"

    def requeue_obstacle(self, run_dir: Path, cause: Cause, changes: Changes) -> str | None:
        if cause not in (Cause.WALLTIME, Cause.PREEMPTED):
            return "submitit's local executor has only this machine"
        if self.restarts + 1 >= _MOST_RUNS:
            return f"submitit's local executor runs a job at most {_MOST_RUNS} times; raise timeout_min"
        return None
