"""Real agents, started as pbsdsh starts them: with no stdin or stdout, and more than once on a node."""

import contextlib
import signal
import subprocess

import anyio
import pytest

from guarded_run.cluster.agents import Agents
from guarded_run.commands.launch import LaunchHistory
from guarded_run.process.grace import FAILED
from guarded_run.schedulers.protocol import Allocation
from tests.support import MARK, python, wait_for

RANK = """
import os, signal, time
signal.signal(signal.SIGUSR1, lambda *_: print("USR1", flush=True))
print("ready", flush=True)
time.sleep(600)
"""


class Site:
    name = "site"

    def __init__(self, work, nodes):
        self.work, self.nodes, self.calls = work, nodes, 0

    def on_every_node(self, argv):
        self.calls += 1
        script = f'for n in {self.nodes}; do SLURMD_NODENAME=$n "$@" </dev/null >/dev/null 2>&1 & done; wait'
        return ["env", f"{MARK}={self.work.path}", "sh", "-c", script, "sh", *argv]


@pytest.fixture(autouse=True)
def on_the_first_node(monkeypatch):
    monkeypatch.setenv("SLURMD_NODENAME", "n1")


def agents_of(work, site, note=print):
    agents = Agents(site, Allocation(nodes=("n1", "n2", "n3")), work.path, note)
    agents.begin({"GUARDED_RUN_TAG": str(work.path)}, LaunchHistory())
    return agents


@contextlib.contextmanager
def rank(work, number, node):
    env = {"GUARDED_RUN_TAG": str(work.path), "SLURMD_NODENAME": node}
    env |= {"RANK": str(number), "LOCAL_RANK": "0", "WORLD_SIZE": "3"}
    with subprocess.Popen(python(RANK), env=work.env | env, stdout=subprocess.PIPE, text=True) as process:
        process.stdout.readline()
        try:
            yield process
        finally:
            process.kill()


def test_one_start_of_the_agents_serves_every_request(work):
    site = Site(work, "n1 n2 n2 n3")

    async def use(process):
        agents = agents_of(work, site)
        assert site.calls == 0
        sample = await agents.sample()
        assert {node.host for node in sample.nodes} == {"n2", "n3"}
        assert [(host, found.rank) for host, found in sample.ranks()] == [("n2", 1)]
        assert sample.missing == ()
        assert await agents.signal_ranks(signal.SIGUSR1)
        assert process.stdout.readline() == "USR1\n"
        assert await agents.sweep(FAILED) == []
        assert process.wait(10) < 0
        assert await agents.faults(expected_gpus=None) == {}
        await agents.close(0)

    with rank(work, 1, "n2") as process:
        anyio.run(use, process)
    assert site.calls == 1
    wait_for(lambda: not work.processes())
    assert not (work.path / "nodes").exists()


def test_nodes_that_cannot_be_reached_are_unseen_and_unconfirmed(work):
    class Refusing(Site):
        def on_every_node(self, argv):
            self.calls += 1
            return ["sh", "-c", "echo 'Unable to create step' >&2; exit 1"]

    site, notes = Refusing(work, ""), []

    async def use():
        agents = agents_of(work, site, notes.append)
        for _ in range(5):
            assert (await agents.sample()).missing == ("n2", "n3")
        assert await agents.sweep(FAILED) == ["n2", "n3"]
        await agents.close(0)

    anyio.run(use)
    assert notes == ["cannot look at the other nodes: Unable to create step"]
    assert site.calls == 2


def test_a_killed_agent_is_replaced(work):
    site = Site(work, "n1 n2 n3")

    def agents_on(node):
        return [p for p in work.processes() if p.environ().get("SLURMD_NODENAME") == node]

    async def use():
        agents = agents_of(work, site)
        await agents.sample()
        agents_on("n3")[0].kill()
        assert await agents.sweep(FAILED) == []
        wait_for(lambda: len(agents_on("n2")) == 1)
        await agents.close(0)

    anyio.run(use)
    assert site.calls == 2


def test_a_run_folder_that_cannot_be_written_does_not_hold_up_a_stop(work):
    (work.path / "nodes").touch()

    async def use():
        agents = agents_of(work, Site(work, "n1 n2 n3"))
        with anyio.fail_after(25):
            assert await agents.sweep(FAILED) == ["n2", "n3"]
            await agents.close(1)

    anyio.run(use)
