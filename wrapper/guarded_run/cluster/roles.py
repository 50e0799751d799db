"""Which part a guard plays in a job that spans several nodes or tasks."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct

from guarded_run.commands.outputs import Described
from guarded_run.reading.origins import Origin
from guarded_run.schedulers.protocol import Allocation, Scheduler

if TYPE_CHECKING:
    from guarded_run.cluster.protocol import OtherNodes

_FIRST_SPECIAL_STEP = 0xFFFFFFF0  # Slurm's batch, extern and interactive steps
# These launchers hand one Slurm task's variables down to all their ranks: (a sign of it, size, rank).
_INNER_LAUNCHERS = (
    ("TORCHELASTIC_RUN_ID", "WORLD_SIZE", "RANK"),
    ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK"),
    ("MPI_LOCALNRANKS", "PMI_SIZE", "PMI_RANK"),
)
_SPREADING_LAUNCHERS = frozenset({"srun", "openmpi", "mpich"})


class Role(Struct, frozen=True, kw_only=True):
    index: int = 0  # 0 decides
    guards: int = 1  # how many share the run
    run_suffix: str = ""  # tells this run's folder from others of the same job
    session: str = ""  # equal for the guards of one start of one step
    one_job: bool = False  # the tasks are declared to work together; else that remains to be seen
    has_neighbours: bool = False  # other guards' runs share the job, and a requeue would end them


def role(environ: Mapping[str, str], described: Described) -> Role:
    step = _number(environ, "SLURM_STEP_ID")
    in_step = step is not None and step < _FIRST_SPECIAL_STEP
    suffix = f"-step{step}" if in_step and step else ""
    for sign, size, rank in _INNER_LAUNCHERS:
        if sign in environ and (_number(environ, size) or 1) > 1:
            return Role(run_suffix=f"{suffix}-rank{_number(environ, rank) or 0}", has_neighbours=True)

    executor = environ.get("SUBMITIT_EXECUTOR")
    if executor == "local":
        tasks, index = _number(environ, "SUBMITIT_LOCAL_NTASKS"), _number(environ, "SUBMITIT_LOCAL_GLOBALID")
        session = f"{_number(environ, 'SUBMITIT_LOCAL_JOB_ID')}"
    elif in_step and "SLURM_PTY_PORT" not in environ:  # a shell of `srun --pty` is alone
        tasks, index = _number(environ, "SLURM_STEP_NUM_TASKS"), _number(environ, "SLURM_PROCID")
        session = f"{_number(environ, 'SLURM_JOB_ID')}.{_number(environ, 'SLURM_RESTART_COUNT') or 0}.{step}"
    else:
        return Role(run_suffix=suffix)
    if tasks is None or index is None or tasks < 2 or index >= tasks:
        return Role(run_suffix=suffix)

    layout = described.layout
    if (layout.launcher == "torchrun" and layout.nodes == 1) or _spreads(described):
        return Role(run_suffix=f"{suffix}-task{index}", has_neighbours=True)
    declared = layout.nodes if described.launchers else _number(environ, "WORLD_SIZE")
    # submitit gives its tasks one fate: it requeues them together.
    one_job = declared == tasks or executor is not None
    return Role(index=index, guards=tasks, run_suffix=suffix, session=session, one_job=one_job)


def origin(role: Role, command: Sequence[str], described: Described) -> Origin:
    """What is known of all the output of this guard's command."""
    if role.guards == 1:
        return Origin()
    is_one_rank = not described.launchers and os.path.basename(command[0]).startswith("python")
    return Origin(rank=role.index if is_one_rank else None, host=node_name(), node=described.layout.node_rank)


def exit_line(role: Role, exit_code: int) -> bytes:
    """What srun would say of a task that failed, were its guard not still running. A rule reads it."""
    return f"\nguarded-run: task {role.index} on {node_name()} exited with code {exit_code}\n".encode()


def node_name() -> str:
    return os.environ.get("SLURMD_NODENAME") or os.uname().nodename


def other_nodes(
    role: Role,
    scheduler: Scheduler,
    allocation: Allocation,
    described: Described,
    run_dir: Path,
    note: Callable[[str], None],
) -> OtherNodes | None:
    """None if the job cannot be anywhere but here. `note` is called on the event loop."""
    if role.guards > 1:
        from guarded_run.cluster.followers import Followers

        return Followers(role, run_dir, note)
    here = allocation.node_named(node_name())
    if all(node == here for node in allocation.nodes):
        return None
    may_hide_a_launcher = not described.launchers and not role.has_neighbours
    if _spreads(described) or (may_hide_a_launcher and scheduler.on_every_node(["true"])):
        from guarded_run.cluster.agents import Agents

        return Agents(scheduler, allocation, run_dir, note)
    return None


async def dismiss_followers(role: Role, run_dir: Path, exit_code: int) -> None:
    """For a deciding guard that launches nothing."""
    if role.guards > 1:
        from guarded_run.cluster.followers import Followers

        await Followers(role, run_dir, note=lambda _: None).close(exit_code)


def _spreads(described: Described) -> bool:
    return not _SPREADING_LAUNCHERS.isdisjoint(described.launchers)


def _number(environ: Mapping[str, str], name: str) -> int | None:
    value = environ.get(name, "")
    return int(value) if value.isdecimal() and len(value) < 20 else None
