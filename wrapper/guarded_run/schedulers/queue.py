"""A scheduler as seen from outside its jobs: what `submit` and the daemon need of it."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.schedulers.protocol import Changes

CONTINUES_VARIABLE = "GUARDED_RUN_CONTINUES"  # the run folder that a job with a new id goes on in


class Submission(Struct, frozen=True, kw_only=True):
    """What the user handed in. The environment may hold secrets."""

    script: str
    options: tuple[str, ...] = ()  # for sbatch, qsub or condor_submit
    arguments: tuple[str, ...] = ()  # for the script
    cwd: str
    environ: dict[str, str] = {}
    mailbox: str = ""

    def text(self) -> str:
        return Path(self.cwd, self.script).read_text(encoding="utf-8-sig", errors="surrogateescape")


class Job(Struct, frozen=True, kw_only=True):
    id: str
    batch: str  # the id that submitting printed: an array's, for one of its tasks
    task: str = ""
    token: str | None = None
    order: float = 0  # greater for a job that was submitted later
    ended: bool = False  # it will not run again unless somebody acts
    lingers: bool = False  # though ended, it stays in the queue, where its user may start it again
    episode: str = ""  # tells the ends of a lingering job apart
    state: str = ""  # in the scheduler's own words
    cause: Cause | None = None  # where the scheduler itself ended it
    host: str | None = None  # where its script ran
    details: dict[str, str] = {}  # for the queue's own use


class Sequel(Struct, frozen=True, kw_only=True):
    """A job that is to continue a run."""

    after: Job
    token: str
    run_dir: str
    changes: Changes
    must_move: bool = False  # it is of no use on the first of the excluded nodes
    node_memory: int  # MiB


class Order(Struct, frozen=True, kw_only=True):
    """One command that puts a job in the queue. It is never repeated blindly."""

    argv: tuple[str, ...]
    variables: dict[str, str] = {}  # laid over the submission's environment
    batch: str | None = None  # where the command revives a job, and prints no id
    options: tuple[str, ...] = ()  # they replace the submission's for the job after this one
    changed: tuple[str, ...] = ()  # diff lines
    notes: tuple[str, ...] = ()


class Queue(Protocol):
    """Methods raise SchedulerError."""

    name: str
    program: str  # the one that submits
    site_variables: tuple[str, ...]  # they tell its commands which cluster is meant

    def cluster(self) -> str:
        """The name under which its bad nodes are remembered."""

    def place(self) -> str:
        """Tells this queue from another whose users have the same home folder."""
        return self.cluster()

    def first(self, submission: Submission, token: str, bad_nodes: Sequence[str]) -> Order: ...

    def again(self, submission: Submission, sequel: Sequel) -> Order:
        """Raises where the changes cannot be had."""

    def batch_in(self, answer: str) -> str | None:
        """The id in what an order's command printed."""

    def jobs(self, batches: Collection[str]) -> list[Job]:
        """With one query. It may list other jobs too."""

    def search(self, missing: Collection[str]) -> list[Job]:
        """What `jobs` cannot see: those that have left the queue, and those known only by their token."""
