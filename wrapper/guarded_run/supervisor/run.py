"""What the parts of the supervisor share."""

import time
from dataclasses import dataclass

from guarded_run.cluster.protocol import OtherNodes
from guarded_run.cluster.roles import Role
from guarded_run.commands.outputs import Described
from guarded_run.planning.resuming import resumes, safe_to_rerun
from guarded_run.process.console import Console
from guarded_run.reading.rules import Rulebook
from guarded_run.records.lock import FolderLock
from guarded_run.records.recorder import Recorder
from guarded_run.schedulers.protocol import Scheduler
from guarded_run.settings import Settings
from guarded_run.summary import Attempt
from guarded_run.supervisor.announcer import Announcer
from guarded_run.supervisor.deadline import Deadline
from guarded_run.supervisor.interruptions import Interruptions
from guarded_run.supervisor.relaunch import Relauncher


@dataclass(kw_only=True)
class Run:
    settings: Settings
    described: Described
    rulebook: Rulebook
    relauncher: Relauncher
    scheduler: Scheduler
    deadline: Deadline
    interruptions: Interruptions
    others: OtherNodes | None
    console: Console
    recorder: Recorder
    announcer: Announcer
    lock: FolderLock | None
    role: Role
    cleaned_up: bool = False

    @property
    def attempts(self) -> list[Attempt]:
        return self.recorder.summary.attempts

    def publish(self) -> None:
        with self.announcer.contained("writing the summary"):
            self.recorder.publish()

    def requeue_obstacle(self, *, planned: bool = False) -> str | None:
        if self.role.has_neighbours:
            return "other tasks share the job"
        return self.others.requeue_obstacle(planned=planned) if self.others else None

    def declared_to_resume(self) -> bool:
        return self.settings.resumable or self.relauncher.known_to_resume()

    def resumes(self) -> bool:
        return resumes(self.attempts, self.declared_to_resume())

    def safe_to_rerun(self) -> bool:
        return safe_to_rerun(self.attempts, self.declared_to_resume(), time.time())
