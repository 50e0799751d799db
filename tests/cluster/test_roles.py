import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.cluster.agents import Agents
from guarded_run.cluster.roles import Role, node_name, origin, other_nodes, role
from guarded_run.commands.outputs import describe
from guarded_run.schedulers.protocol import Allocation

STEP = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "2"}
PLAIN = "python train.py"


def role_of(command, environ):
    return role(environ, describe(command.split(), environ))


@pytest.mark.parametrize(
    "environ",
    [
        {},
        {"SLURM_JOB_ID": "7", "SLURM_NTASKS": "4", "SLURM_PROCID": "0"},  # a batch script
        STEP | {"SLURM_STEP_ID": "4294967290"},  # salloc's shell
        STEP | {"SLURM_PTY_PORT": "40000"},
        STEP | {"SLURM_STEP_NUM_TASKS": "1", "SLURM_PROCID": "0"},
    ],
)
def test_a_guard_that_srun_did_not_multiply_is_alone(environ):
    assert role_of("torchrun --nnodes 4 train.py", environ) == Role()


@pytest.mark.parametrize(
    ("command", "more", "one_job"),
    [
        ("torchrun --nnodes 4 train.py", {}, True),
        ("torchrun --nnodes 2 train.py", {}, False),  # two jobs in one step
        (PLAIN, {"WORLD_SIZE": "4"}, True),
        (PLAIN, {"MASTER_ADDR": "n1"}, False),
        (PLAIN, {"SUBMITIT_EXECUTOR": "slurm"}, True),
        ("accelerate launch train.py", {}, False),  # its default configuration may name more machines
    ],
)
def test_tasks_are_one_job_only_where_that_is_declared(command, more, one_job):
    assert role_of(command, STEP | more) == Role(index=2, guards=4, session="7.0.0", one_job=one_job)


def test_single_node_launchers_get_a_run_each():
    assert role_of("torchrun --standalone train.py", STEP) == Role(run_suffix="-task2", has_neighbours=True)


def test_ranks_of_another_launcher_do_not_take_their_tasks_number():
    environ = STEP | {"OMPI_COMM_WORLD_SIZE": "32", "OMPI_COMM_WORLD_RANK": "17"}
    assert role_of(PLAIN, environ) == Role(run_suffix="-rank17", has_neighbours=True)


def test_a_requeue_keeps_the_folder_and_changes_the_session():
    step = STEP | {"SLURM_STEP_ID": "3"}
    before, after = role_of(PLAIN, step), role_of(PLAIN, step | {"SLURM_RESTART_COUNT": "1"})
    assert before.run_suffix == after.run_suffix == "-step3"
    assert before.session != after.session


def test_submitits_local_tasks_share_a_run():
    environ = {"SUBMITIT_EXECUTOR": "local", "SUBMITIT_LOCAL_JOB_ID": "99"}
    environ |= {"SUBMITIT_LOCAL_NTASKS": "3", "SUBMITIT_LOCAL_GLOBALID": "1"}
    assert role_of(PLAIN, environ) == Role(index=1, guards=3, session="99", one_job=True)


@given(st.dictionaries(st.sampled_from([*STEP, "WORLD_SIZE", "SLURM_RESTART_COUNT"]), st.text(max_size=30)))
def test_no_environment_gives_an_impossible_role(changes):
    found = role_of(PLAIN, STEP | changes)
    assert 0 <= found.index < found.guards
    assert "/" not in found.session + found.run_suffix


@pytest.mark.parametrize(
    ("command", "rank"), [(PLAIN, 2), ("bash train.sh", None), ("python -m torch.distributed.run t.py", None)]
)
def test_a_task_is_a_rank_only_if_it_runs_python_itself(command, rank):
    assert origin(Role(index=2, guards=4), command.split(), describe(command.split(), {})).rank == rank


class Reaching:
    def on_every_node(self, argv):
        return list(argv)


@pytest.mark.parametrize(
    ("command", "nodes", "has_agents"),
    [
        ("srun python t.py", (node_name(), "far"), True),
        ("mpirun python t.py", (node_name(), "far"), True),
        ("bash launch.sh", (node_name(), "far"), True),
        ("srun python t.py", ("far",), True),  # from a login node
        ("srun python t.py", (node_name(),), False),
        ("torchrun t.py", (node_name(), "far"), False),
        ("mpirun python t.py", (), False),
    ],
)
def test_agents_serve_only_jobs_that_can_be_elsewhere(tmp_path, command, nodes, has_agents):
    others = other_nodes(
        Role(), Reaching(), Allocation(nodes=nodes), describe(command.split(), {}), tmp_path, print
    )
    assert isinstance(others, Agents) == has_agents
