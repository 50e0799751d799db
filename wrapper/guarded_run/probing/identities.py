"""Which rank a launcher says that a process is."""

import re
from collections.abc import Mapping
from typing import NamedTuple

# The rank, the world size and the number of ranks on this node. The innermost launcher comes first.
_VARIABLES = (
    ("RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("LOCAL_RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"),
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("MV2_COMM_WORLD_RANK", "MV2_COMM_WORLD_SIZE", "MV2_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"),
    ("PALS_RANKID", "PMI_SIZE", "PALS_LOCAL_SIZE"),
    ("HOROVOD_RANK", "HOROVOD_SIZE", "HOROVOD_LOCAL_SIZE"),
    ("FLUX_TASK_RANK", "FLUX_JOB_SIZE", ""),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", ""),
    ("PMIX_RANK", "", ""),
)
_NUMBER = "[0-9]{1,10}"
_FIRST_SPECIAL_STEP = 2**32 - 16  # Slurm's batch, extern and interactive steps


class Identity(NamedTuple):
    variable: str
    rank: int | None
    world_size: int | None
    local_size: int | None


def identity(environ: Mapping[str, str]) -> Identity | None:
    def number(name: str) -> int | None:
        return int(environ[name]) if re.fullmatch(_NUMBER, environ.get(name, "")) else None

    found = []
    for variable, world, local in _VARIABLES:
        rank, local_size = number(variable), number(local)
        if rank is None:
            continue
        if variable == "SLURM_PROCID":
            if (step := number("SLURM_STEP_ID")) is None or step >= _FIRST_SPECIAL_STEP:
                continue
            local_size = _tasks_on(number("SLURM_NODEID"), environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
        elif variable == "LOCAL_RANK" and (node := number("NODE_RANK") or number("GROUP_RANK")):
            rank = node * local_size + rank if local_size else None
        found.append(Identity(variable, rank, number(world), local_size))
    if not found:
        return None
    # A wrapper script often copies the launcher's rank to RANK, and leaves the sizes where they were.
    inner = found[0]
    for outer in found[1:]:
        if outer.rank == inner.rank and inner.world_size in (None, outer.world_size):
            inner = inner._replace(
                world_size=outer.world_size, local_size=inner.local_size or outer.local_size
            )
    return inner


def step_nodes(environ: Mapping[str, str]) -> int:
    text = environ.get("SLURM_STEP_NUM_NODES", "")
    return int(text) if re.fullmatch(_NUMBER, text) else 0


def _tasks_on(node: int | None, tasks_per_node: str) -> int | None:
    """Slurm writes 2, 2, 2, 1 as `2(x3),1`."""
    if node is not None:
        for tasks, times in re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,9})\))?", tasks_per_node):
            node -= int(times or 1)
            if node < 0:
                return int(tasks)
    return None
