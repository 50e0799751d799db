import threading

import anyio
import pytest

from guarded_run.cluster.exchange import Exchange, Pace
from guarded_run.cluster.followers import Followers, session_folder
from guarded_run.cluster.member import Member, gpus_due
from guarded_run.cluster.messages import Report
from guarded_run.cluster.roles import Role
from guarded_run.commands.launch import LaunchHistory
from guarded_run.process.grace import FAILED
from tests.support import wait_for


@pytest.mark.parametrize(
    ("environ", "due"),
    [
        ({}, 4),
        ({"SLURM_JOB_GPUS": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4"}, 4),
        ({"SLURM_JOB_GPUS": "0,1,2,3", "SLURM_GPUS_ON_NODE": "2"}, 2),  # --gpus=6 on two nodes
        ({"SLURM_JOB_GPUS": "0,1,2,3"}, None),  # a step with --gres=none
        ({"SLURM_STEP_GPUS": "0,1,2,3", "SLURM_GPUS_ON_NODE": "4", "CUDA_VISIBLE_DEVICES": "0"}, 1),
    ],
)
def test_a_node_is_not_blamed_for_gpus_that_it_was_not_given(environ, due):
    assert gpus_due(4, environ) == due
    assert gpus_due(None, environ) is None


class UnfitNode:
    def fault(self, run_dir, expected_gpus):
        return f"only 3 of {expected_gpus} GPUs are present"

    def sweep(self, grace):
        return False


def test_an_unfit_node_and_a_rank_that_will_not_die_are_reported(tmp_path):
    role, done = Role(guards=2, session="s", one_job=True), threading.Event()

    def serve():
        folder = session_folder(tmp_path, role, 0)
        wait_for(folder.exists)
        member = Member(Exchange(folder), "task-1", Pace(1), tmp_path)
        while not done.wait(0.02):
            if orders := member.listen():
                member.obey(orders, UnfitNode())
            member.tell(Report(host="n2", answers=member.answers()))

    async def ask():
        followers = Followers(role, tmp_path, print)
        followers.begin({}, LaunchHistory())
        found = await followers.faults(4), await followers.sweep(FAILED)
        await followers.close(1)
        return found

    threading.Thread(target=serve, daemon=True).start()
    try:
        assert anyio.run(ask) == ({"n2": "only 3 of 4 GPUs are present"}, ["n2"])
    finally:
        done.set()
