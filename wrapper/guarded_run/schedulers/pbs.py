"""PBS: the deadline, why TERM came, and a successor job, since a job's owner may not rerun it."""

import os
import re
import shlex
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from guarded_run.causes import Cause
from guarded_run.errors import EXIT_RUN_AGAIN
from guarded_run.schedulers import storage
from guarded_run.schedulers.calls import UnansweredError, call
from guarded_run.schedulers.mailbox import node_memory
from guarded_run.schedulers.pbs_jobs import JOB_ID, PbsJob, qstat
from guarded_run.schedulers.pbs_request import Request, directives_in, submitted_with
from guarded_run.schedulers.protocol import (
    Allocation,
    Changes,
    Interruption,
    Requeued,
    Scheduler,
    SchedulerError,
)
from guarded_run.schedulers.queue import CONTINUES_VARIABLE, Order

AFTER_VARIABLE = "GUARDED_RUN_AFTER"
_CLOCKS_DIFFER_BY = 2.0
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONHOME", "PYTHONPATH")
_CANCELLED = Requeued(exit_code=143, cancelled=True)


class Pbs(Scheduler):
    name = "pbs"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self.job_id: str = environ["PBS_JOBID"]
        self._job: PbsJob | None = None  # the newest record
        self._array: PbsJob | None = None
        self._successor: str | None = None

    @cached_property
    def restarts(self) -> int:  # type: ignore[override]
        job = self._job or self._read()
        return max(job.run_count - 1, 0) if job else 0

    def run_id(self) -> str:
        return "pbs-" + re.sub(r"\W+", "_", self.job_id.partition(".")[0]).rstrip("_")

    def arrive(self, run_dir: Path) -> list[str]:
        if self._job is None:
            return ["qstat does not show this job, so its time limit is not known; pass --walltime"]
        return []

    def leave(self, run_dir: Path) -> None:
        if self._successor:
            self._uphold_cancel()
        elif self._follows_deleted_job:  # or the rest of the script would run
            with suppress(SchedulerError):
                call(["qdel", self.job_id], env=self._environ)

    def allocation(self) -> Allocation:
        job = self._read() or self._job or PbsJob()
        return Allocation(
            started_at=job.started_at,
            deadline=job.deadline,
            nodes=tuple(dict.fromkeys(self._slots())),
            cancelled=self._follows_deleted_job,
            look_again_in=300.0,  # sites ask for few calls of qstat, and walltimes seldom change
        )

    def why_signalled(self) -> Interruption:
        job = self._read(tries=2) or self._job or PbsJob()
        if job.deleted:
            return Interruption(Cause.CANCELLED)
        if job.being_rerun:
            return Interruption(Cause.PREEMPTED, comes_back=True)
        if job.deadline and time.time() >= job.deadline - _CLOCKS_DIFFER_BY:
            return Interruption(Cause.WALLTIME)
        return Interruption(Cause.CANCELLED)

    def requeue_obstacle(self, run_dir: Path, cause: Cause, changes: Changes) -> str | None:
        if self._environ.get("PBS_ENVIRONMENT") == "PBS_INTERACTIVE":
            return "an interactive job cannot be submitted again"
        if not shutil.which("qsub", path=self._environ.get("PATH")):
            return "there is no qsub on this node"
        if lost := next((folder for folder in (run_dir, Path.cwd()) if self._would_be_lost(folder)), None):
            return f"{lost} would not outlive this job; work in a folder on shared storage"
        try:
            self._order(run_dir, changes)
        except SchedulerError as error:
            return str(error)
        return None

    def requeue(self, run_dir: Path, cause: Cause, changes: Changes) -> Requeued:
        job = self._read(tries=3)
        if job is None:
            raise SchedulerError("qstat does not answer, so a qdel cannot be ruled out")
        if job.deleted:
            return _CANCELLED
        if job.being_rerun:
            return Requeued(exit_code=EXIT_RUN_AGAIN, note="PBS is running the job again")
        order = self._order(run_dir, changes)
        if self._successor is None:
            env = self._submitted_environment(job) | order.variables
            try:
                answer = call(order.argv, env=env, cwd=self._workdir(), tries=1, timeout=60)
            except UnansweredError as error:
                raise SchedulerError(f"{error}; a successor may be in the queue all the same") from None
            if (successor := batch_in(answer)) is None:
                raise SchedulerError(f"qsub printed no job id: {answer[:200]!r}")
            self._successor = successor
        if self._uphold_cancel():
            return _CANCELLED
        note = f"the run continues in job {self._successor}"
        if changes.exclude and cause not in (Cause.WALLTIME, Cause.PREEMPTED, Cause.HOST_OOM):
            note += f"; PBS cannot exclude nodes, so report {changes.exclude[0]} to the site"
        return Requeued(exit_code=EXIT_RUN_AGAIN, changed=order.changed, note=note)

    def on_every_node(self, argv: Sequence[str]) -> list[str] | None:
        """pbsdsh starts a task for each line of the node file, unless it is given one line's index."""
        slots = self._slots()
        if not slots or not shutil.which("pbsdsh", path=self._environ.get("PATH")):
            return None
        indices = " ".join(str(slots.index(node)) for node in dict.fromkeys(slots))
        loop = f'for i in {indices}; do pbsdsh -n "$i" -- /usr/bin/env "$@" & done; wait'
        # A task gets nothing of what the script has set up, and a Python from a module needs these.
        needed = [f"{name}={self._environ[name]}" for name in _SEARCH_PATHS if name in self._environ]
        return ["/bin/sh", "-c", loop, "sh", *needed, *argv]

    def _read(self, tries: int = 1) -> PbsJob | None:
        with suppress(SchedulerError):
            # The server may spell its own name differently from PBS_JOBID.
            for job in qstat(self._environ, self.job_id, tries=tries).values():
                self._job = job
                return job
        return None

    @cached_property
    def _follows_deleted_job(self) -> bool:
        """PBS starts a successor even after a qdel, which may have come when no guard was left to see it."""
        before = self._environ.get(AFTER_VARIABLE, "")
        with suppress(SchedulerError):
            if JOB_ID.fullmatch(before):
                return any(job.deleted for job in qstat(self._environ, "-x", before, tries=2).values())
        return False

    def _uphold_cancel(self) -> bool:
        job = self._read()
        if job is None or not job.deleted:
            return False
        with suppress(SchedulerError):  # the successor also looks for itself
            call(["qdel", str(self._successor)], env=self._environ)
        self._successor = None
        return True

    def _slots(self) -> list[str]:
        with suppress(OSError):
            return os.fsdecode(Path(self._environ.get("PBS_NODEFILE", "")).read_bytes()).split()
        return []

    def _workdir(self) -> str:
        return self._environ.get("PBS_O_WORKDIR", ".")

    def _order(self, run_dir: Path, changes: Changes) -> Order:
        job = self._job or self._read(tries=2)
        if job is None:
            raise SchedulerError("qstat does not show this job")
        options, named = submitted_with(self._as_submitted(job), self._environ)
        script, text = self._script(named)
        request = Request(options, directives_in(text)).following(self.job_id, self._workdir())
        changed: tuple[str, ...] = ()
        if changes.more_memory:
            request, changed = request.with_more_memory(node_memory(), job.hosts)
        if name := self._environ.get("PBS_JOBNAME"):  # or it would be named after PBS's copy of the script
            request = request.with_option("-N", name)
        if "[" not in self.job_id:  # nothing can wait for one task of an array
            request = Request(
                [*request.options, ("-W", f"depend=afterany:{self.job_id}")], request.directives
            )
        ours = {CONTINUES_VARIABLE: os.path.abspath(run_dir), AFTER_VARIABLE: self.job_id}
        # By name only: the values stay out of the command line, and need no quoting.
        theirs = (name for name in job.variables if name not in ours and not name.startswith("PBS_O_"))
        request = request.with_option("-v", ",".join(theirs) if request.value("-V") is None else "")
        return Order(argv=request.exporting(ours).argv(script), variables=ours, changed=changed)

    def _as_submitted(self, job: PbsJob) -> PbsJob:
        """Only an array's own record has the qsub line, not those of its tasks."""
        if "[" not in self.job_id:
            return job
        if self._array is None:
            arrays = qstat(self._environ, re.sub(r"\[[0-9]+\]", "[]", self.job_id))
            if not arrays:
                raise SchedulerError("qstat does not show this job's array")
            self._array = next(iter(arrays.values()))
        return self._array

    def _script(self, named: str | None) -> tuple[str, str]:
        """PBS's own copy, where it can be read: the user may have edited the file for the next experiment."""
        spool = Path(self._environ.get("PBS_NODEFILE", "/")).parent.parent / "mom_priv" / "jobs"
        for path in (spool / f"{self.job_id}.SC", *([Path(self._workdir(), named)] if named else [])):
            with suppress(OSError):
                return str(path), path.read_text(encoding="utf-8", errors="surrogateescape")
        raise SchedulerError(f"the job's script cannot be found ({shlex.quote(named or 'standard input')})")

    def _submitted_environment(self, job: PbsJob) -> dict[str, str]:
        """As qsub had it, and not as the script has since changed it."""
        variables = job.submitted_variables(self._environ)
        basics = {n.removeprefix("PBS_O_"): v for n, v in variables.items() if n.startswith("PBS_O_")}
        env = {
            name: value
            for name, value in basics.items()
            if name in ("HOME", "LOGNAME", "LANG", "SHELL", "TZ")
        }
        env |= {name: value for name, value in variables.items() if not name.startswith("PBS_O_")}
        for name, value in self._environ.items():
            if name.startswith(("PBS_CONF", "PBS_SERVER", "PBS_DEFAULT", "PBS_EXEC", "KRB5")):
                env.setdefault(name, value)
        path = env.get("PATH") or basics.get("PATH", "")
        if not shutil.which("qsub", path=path):
            path = os.pathsep.join(filter(None, [path, self._environ.get("PATH")]))
        return env | {"PATH": path, "PWD": self._workdir()}

    def _would_be_lost(self, folder: Path) -> bool:
        environ = self._environ
        own = [environ.get(name, "") for name in ("TMPDIR", "PBS_JOBDIR", "PBS_JOBFS")]
        if any(
            self.job_id in place and folder.resolve().is_relative_to(Path(place).resolve()) for place in own
        ):
            return True
        places = [environ[name] for name in ("HOME", "PBS_O_WORKDIR") if name in environ]
        return storage.stays_behind(folder, places, storage.file_systems())


def batch_in(answer: str) -> str | None:
    """Sites print their own lines around the id."""
    return next((line for line in map(str.strip, answer.splitlines()) if JOB_ID.fullmatch(line)), None)
