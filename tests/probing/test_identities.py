import pytest

from guarded_run.probing.identities import identity

STEP = (
    "SLURM_PROCID=6 SLURM_STEP_ID=0 SLURM_STEP_NUM_TASKS=7 SLURM_NODEID=3 SLURM_STEP_TASKS_PER_NODE=2(x3),1"
)


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        ("RANK=5 LOCAL_RANK=1 WORLD_SIZE=8 LOCAL_WORLD_SIZE=4", (5, 8, 4)),
        ("OMPI_COMM_WORLD_RANK=2 OMPI_COMM_WORLD_SIZE=4 OMPI_COMM_WORLD_LOCAL_SIZE=2", (2, 4, 2)),
        ("PMI_RANK=1 PMI_SIZE=2 MPI_LOCALNRANKS=2", (1, 2, 2)),
        (STEP, (6, 7, 1)),
        (f"{STEP} RANK=6", (6, 7, 1)),
        (f"{STEP} RANK=48 WORLD_SIZE=56 LOCAL_WORLD_SIZE=8", (48, 56, 8)),
        ("LOCAL_RANK=1 NODE_RANK=0 WORLD_SIZE=2", (1, 2, None)),
        ("LOCAL_RANK=1 NODE_RANK=1 WORLD_SIZE=4", (None, 4, None)),
        ("SLURM_PROCID=0 SLURM_NTASKS=8", None),  # a batch script
        ("SLURM_PROCID=0 SLURM_STEP_ID=4294967290", None),  # salloc's shell
        ("RANK=-1", None),
    ],
)
def test_identity(variables, expected):
    found = identity(dict(each.split("=") for each in variables.split()))
    assert (found and found[1:]) == expected
