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


class Interruption(Struct, frozen=True):
    """Why the guard was sent TERM."""

    cause: Cause  # cancelled, walltime, preempted or node-failure
    comes_back: bool = False  # the scheduler runs the job again by itself


class Changes(Struct, frozen=True, kw_only=True):
    """What a requeued job needs that this one lacked."""

    exclude: tuple[str, ...] = ()
    more_memory: bool = False


class Requeued(Struct, frozen=True, kw_only=True):
    exit_code: int  # what the guard must exit with for the requeue to hold
    cancelled: bool = False  # the user was first: nothing was requeued
    changed: tuple[str, ...] = ()  # diff lines, such as "+ ExcNodeList=n2"
    note: str = ""


class Scheduler(Protocol):
    name: str
    job_id: str | None

    def run_id(self) -> str | None:
        """The run folder's name: the same after each requeue. None outside a job."""

    def allocation(self) -> Allocation: ...

    def why_signalled(self) -> Interruption:
        """Whatever it cannot explain is a cancel."""

    def requeue_obstacle(self, run_dir: Path, cause: Cause, changes: Changes) -> str | None:
        """Why a requeue is impossible, cannot bring the changes, or would lose work."""

    def requeue(self, run_dir: Path, cause: Cause, changes: Changes) -> Requeued:
        """Never twice, and never for a cancelled job. TERM may arrive during the call."""

    def on_every_node(self, argv: Sequence[str]) -> list[str] | None:
        """A command that runs `argv` once on each node, beside the job. None where there is no way."""
