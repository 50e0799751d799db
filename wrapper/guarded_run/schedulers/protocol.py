"""What the guard needs of a scheduler. Methods may block, within their own time-outs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from guarded_run.causes import Cause


class SchedulerError(Exception):
    """The scheduler did not answer, or refused."""


class Allocation(Struct, frozen=True, kw_only=True):
    """Times are seconds since the epoch."""

    started_at: float | None = None
    deadline: float | None = None
    preempted: bool = False  # a grace period has begun
    nodes: tuple[str, ...] = ()
    aliases: dict[str, str] = {}  # host name to node name, where they differ
    cancelled: bool = False  # the user cancelled the job that this one continues
    leave_with: int | None = None  # exit at once with this code, and leave the run as it is
    superseded: bool = False  # the job runs again elsewhere, and nobody told this node
    look_again_in: float = 120.0  # seconds until it is worth asking again

    def node_named(self, host: str | None) -> str | None:
        """The allocated node that a host name means. A job can print any name."""
        for name in (host, host.partition(".")[0]) if host else ():
            name = self.aliases.get(name, name)
            for node in self.nodes:
                if name in (node, node.partition(".")[0]):
                    return node
        return None


class Interruption(Struct, frozen=True):
    """Why the guard was sent TERM."""

    cause: Cause  # cancelled, walltime, preempted or node-failure
    comes_back: bool = False  # the scheduler runs the job again by itself
    host: str | None = None  # the node that failed


class Changes(Struct, frozen=True, kw_only=True):
    """What a requeued job needs that this one lacked."""

    exclude: tuple[str, ...] = ()
    more_memory: bool = False


class Requeued(Struct, frozen=True, kw_only=True):
    exit_code: int  # what the guard must exit with for the requeue to hold
    cancelled: bool = False  # the user was first: nothing was requeued
    term_follows: bool = False  # wait for it, or the job script would go on as if the training were over
    changed: tuple[str, ...] = ()  # diff lines, such as "+ ExcNodeList=n2"
    note: str = ""


class Scheduler(Protocol):
    """An adapter subclasses this, to inherit the hooks that it does not need."""

    name: str
    job_id: str | None
    restarts: int = 0  # how often the scheduler has started this job before

    def run_id(self) -> str | None:
        """The run folder's name: the same after each requeue. None outside a job."""

    def arrive(self, run_dir: Path) -> list[str]:
        """Called before the first attempt. Returns notes for the user."""
        return []

    def leave(self, run_dir: Path) -> None:
        """Called last, when the job's processes are gone and the guard has nothing more to print."""
        return

    def has_failed(self, host: str) -> bool:
        """Whether this node, on which an earlier guard vanished, is known to be down."""
        return False

    def allocation(self) -> Allocation: ...

    def why_signalled(self) -> Interruption:
        """Whatever it cannot explain is a cancel."""

    def requeue_obstacle(self, run_dir: Path, cause: Cause, changes: Changes) -> str | None:
        """Why a requeue is impossible, cannot bring the changes, or would lose work."""

    def requeue(self, run_dir: Path, cause: Cause, changes: Changes) -> Requeued:
        """Never twice, and never for a cancelled job. TERM may arrive during the call."""

    def on_every_node(self, argv: Sequence[str]) -> list[str] | None:
        """A command that runs `argv` once on each node, beside the job. None where there is no way."""
