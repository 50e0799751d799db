"""What the guard asks of Slurm about the job that it runs in."""

import re
import shlex
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress

from guarded_run.schedulers.calls import UnansweredError, call
from guarded_run.schedulers.hostlists import expand
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.scontrol import Record, number, scontrol, show

ACTIVE = ("RUNNING", "SIGNALING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING")
_PATIENTLY = 12  # tries: a few minutes, which outlasts a restart of the controller
_GPU_REQUESTS = (
    *("SLURM_GPUS", "SLURM_GPUS_PER_TASK", "SLURM_GPUS_PER_NODE", "SLURM_GPUS_PER_SOCKET", "SLURM_GRES"),
    *(
        "SLURM_NTASKS_PER_GPU",
        "SLURM_CPUS_PER_GPU",
        "SLURM_MEM_PER_GPU",
        "SLURM_GPU_BIND",
        "SLURM_TRES_PER_TASK",
    ),
)


class OwnJob:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.raw_id = environ["SLURM_JOB_ID"]
        array, task = environ.get("SLURM_ARRAY_JOB_ID"), environ.get("SLURM_ARRAY_TASK_ID")
        self.array_id = f"{array}_{task}" if array and task else None
        # One task has the id of its whole array, and a request with that id would reach them all.
        self.target = self.array_id if self.array_id and array == self.raw_id else self.raw_id
        self._has_scontrol = shutil.which("scontrol", path=environ.get("PATH")) is not None
        self.restarts = number(environ, "SLURM_RESTART_COUNT") or 0
        self.running: Record | None = None  # the newest record from while this run was the active one

    def read(self, tries: int = 3) -> Record:
        records = show(self._environ, "job", self.target, tries=tries)
        job = next((record for record in records if record.get("JobId") == self.raw_id), None)
        if job is None:
            raise SchedulerError(f"Slurm does not show job {self.raw_id}")
        if job.get("JobState") in ACTIVE:
            if self.running is None:
                self.restarts = min(self.restarts, number(job, "Restarts") or 0)
            if not self.was_requeued(job):
                self.running = job
        return job

    def read_if_possible(self, tries: int = 1) -> Record | None:
        if self._has_scontrol:
            with suppress(SchedulerError):
                return self.read(tries)
        return None

    def known(self) -> Record | None:
        """What does not change while the job runs, at no cost after the first time."""
        return self.running or self.read_if_possible(tries=2)

    def was_requeued(self, job: Record) -> bool:
        # A controller that has crashed may have forgotten that it started the job.
        return (number(job, "Restarts") or 0) > self.restarts or job.get("JobState") == "PENDING"

    def hostlist(self) -> str:
        return (self.running or {}).get("NodeList") or self._environ.get("SLURM_JOB_NODELIST", "")

    def nodes(self) -> tuple[str, ...]:
        with suppress(SchedulerError):
            return tuple(expand(self.hostlist()))
        return ()

    def failed_among(self, hostlist: str) -> str | None:
        with suppress(SchedulerError):
            for node in show(self._environ, "node", hostlist, tries=1) if hostlist else ():
                if re.search(r"\bDOWN|NOT_RESPONDING", node.get("State", "")):
                    return node["NodeName"]
        return None

    def step(self, count: int, argv: Sequence[str], *, with_gpus: bool = False) -> list[str]:
        """A command that runs `argv` once on each of `count` nodes, beside the job's own steps."""
        # Each option overrides something that the job's own variables would hand down to this step.
        srun = [
            *("srun", f"--jobid={self.raw_id}", "--job-name=guarded-run", "--overlap", "--mem=0"),
            *(f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--cpus-per-task=1"),
            *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"),
        ]
        unset = [word for name in _GPU_REQUESTS if name in self._environ for word in ("-u", name)]
        srun = ["env", *unset, *srun] if unset else srun
        if not with_gpus:
            return [*srun, "--gres=none", *argv]
        if not (gpus := number(self._environ, "SLURM_GPUS_ON_NODE")):
            return [*srun, *argv]
        # The first fails where the nodes have unequal numbers of GPUs.
        each = shlex.join(srun)
        return ["sh", "-c", f'{each} --gpus-per-node={gpus} "$@" || {each} --gres=none "$@"', "sh", *argv]

    def is_ending(self) -> bool:
        """For whoever has seen a TERM, so true unless Slurm says otherwise."""
        job = self.read_if_possible()
        return job is None or not self._is_this_run_active(job)

    def _is_this_run_active(self, job: Record) -> bool:
        return job.get("JobState") in ACTIVE and not self.was_requeued(job)

    def request_requeue(self, fields: Sequence[str]) -> Record:
        """`fields` are updated along with it, for a caller that may not live to do so.

        Slurm, the user or the framework may have been first, and an unanswered request may have been
        carried out. So the job's record alone says whether to ask.
        """
        job = self.read(_PATIENTLY)
        if fields and self._is_this_run_active(job):
            self._requeue_from_a_step(fields)
            job = self.read(_PATIENTLY)
        for _ in range(_PATIENTLY):
            if self._is_this_run_active(job):
                how = ["Incomplete"]  # or this would revive a job that was cancelled a moment ago
            elif job.get("Reason") == "TimeLimit" and not self.was_requeued(job):
                how = []
            else:
                break
            with suppress(UnansweredError):
                scontrol(self._environ, "requeue", *how, self.target, tries=1)
            job = self.read(_PATIENTLY)
        return job

    def _requeue_from_a_step(self, fields: Sequence[str]) -> None:
        """A step has its KillWait even after the job script has died."""
        script = 'trap "" TERM; scontrol requeue Incomplete "$0"; scontrol update "JobId=$0" "$@"'
        with suppress(SchedulerError):
            call(self.step(1, ["/bin/sh", "-c", script, self.target, *fields]), env=self._environ, tries=1)

    def uphold_cancel(self) -> None:
        """A framework that was saving its checkpoint may since have revived the job with a plain requeue."""
        job = self.read_if_possible()
        if job is not None and self.was_requeued(job):
            with suppress(SchedulerError):
                call(["scancel", self.target], env=self._environ)
