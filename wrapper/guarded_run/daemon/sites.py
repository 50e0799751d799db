"""Which scheduler a job was handed to, in a form that a daemon with a bare environment can use."""

import os
import shutil
from collections.abc import Callable, Mapping

from msgspec import Struct

from guarded_run.errors import UsageError
from guarded_run.schedulers.condor_queue import CondorQueue
from guarded_run.schedulers.pbs_queue import PbsQueue
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.queue import Queue
from guarded_run.schedulers.slurm_queue import SlurmQueue

QUEUES: dict[str, Callable[[Mapping[str, str]], Queue]] = {
    "slurm": SlurmQueue,
    "pbs": PbsQueue,
    "htcondor": CondorQueue,
}


class Site(Struct, frozen=True, kw_only=True):
    scheduler: str
    place: str
    programs: str  # the folder of its commands
    variables: tuple[tuple[str, str], ...] = ()

    @classmethod
    def of(cls, queue: Queue, environ: Mapping[str, str]) -> "Site":
        program = shutil.which(queue.program, path=environ.get("PATH"))
        if program is None:
            raise UsageError(f"{queue.program} is not on PATH; submit from a login node of the cluster")
        return cls(
            scheduler=queue.name,
            place=queue.place(),
            programs=os.path.dirname(os.path.abspath(program)),
            variables=tuple((name, environ[name]) for name in queue.site_variables if name in environ),
        )

    def queue(self) -> Queue:
        if self.scheduler not in QUEUES:
            raise SchedulerError(f"this version does not know {self.scheduler}")
        make = QUEUES[self.scheduler]
        own = {name: value for name, value in os.environ.items() if name not in make({}).site_variables}
        path = os.pathsep.join([self.programs, os.environ.get("PATH", os.defpath)])
        return make(own | dict(self.variables) | {"PATH": path})
