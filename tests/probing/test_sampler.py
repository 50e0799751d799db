"""Real processes, looked at from outside."""

import os
import socket
import subprocess
import sys

import msgspec
import psutil
import pytest

from guarded_run.probing import sockets
from guarded_run.probing.ranks import find_ranks
from guarded_run.probing.sampler import Sampler
from tests.support import wait_for

PRELUDE = "import os, sys, time, threading, subprocess, multiprocessing as mp, queue, ctypes\n"
HELPERS = """
def join_group():
    def loop(): ctypes.CDLL(None).prctl(15, b"pt_gloo_runloop"); time.sleep(999)
    threading.Thread(target=loop, daemon=True).start()
def start_child(**variables):
    sys.argv[1:] or subprocess.Popen([*sys.orig_argv, "child"], env=os.environ | variables)
"""


@pytest.fixture
def start(work):
    """Runs a shell script below a stand-in for the keeper. `$JOB` runs `code`."""

    def run(code, script="$JOB"):
        (work.path / "job.py").write_text(PRELUDE + HELPERS + code)
        env = work.env | {"JOB": f"{sys.executable} job.py"}
        keeper = subprocess.Popen(
            ["sh", "-c", 'sh -c "$0"; :', script], cwd=work.path, env=env, stdin=subprocess.PIPE
        )
        keepers.append(keeper)
        return keeper.pid

    keepers = []
    yield run
    for keeper in keepers:
        keeper.kill()
        keeper.wait()
        keeper.stdin.close()


def settled(sampler, condition):
    return wait_for(lambda: condition(sample := sampler.sample()) and sample)


@pytest.mark.parametrize(
    ("code", "wait", "loop"),
    [
        ("threading.Event().wait()", "lock", None),
        ("mp.Queue().get()", "pipe", None),
        ("mp.Queue().get(timeout=999)", "pipe", None),
        ("time.sleep(999)", "sleep", None),
        ("for _ in range(9999): time.sleep(0.1)", "sleep", "advancing"),
        ("while True: pass", "running", "waiting"),
        ("subprocess.run(['sleep', '999'])", "child", None),
        ("input()", "debugger", None),
        ("os.dup2(os.pipe()[1], 1); os.write(1, bytes(1 << 20))", "output", None),
        ("os.kill(os.getpid(), 19)", "stopped", None),
    ],
)
def test_what_a_rank_waits_for(start, code, wait, loop):
    sampler = Sampler("tag", start(code))
    sample = settled(sampler, lambda node: [(rank.wait, rank.loop) for rank in node.ranks] == [(wait, loop)])
    assert (sample.ranks[0].rank, sample.ranks[0].launched) == (0, False)


def test_a_rank_that_joins_a_thread_after_its_end_is_exiting(start):
    sampler = Sampler("tag", start("threading.Thread(target=time.sleep, args=(999,)).start()"))
    assert (
        settled(sampler, lambda node: node.ranks and "_shutdown" in node.ranks[0].line).ranks[0].wait
        == "exiting"
    )


def test_locals_change_the_digest_and_are_not_recorded(start):
    code = "def work(token):\n for count in range(9999): time.sleep(0.05)\nwork('hf_' + 'secret')"
    sampler = Sampler("tag", start(code))
    first = settled(sampler, lambda node: node.ranks and node.ranks[0].line.startswith("work (job.py:"))
    second = settled(sampler, lambda node: node.ranks[0].digest != first.ranks[0].digest)
    assert b"secret" not in msgspec.json.encode(second)


@pytest.mark.parametrize(
    ("code", "script", "numbers"),
    [
        ("", "RANK=0 $JOB & RANK=1 sh -c 'timeout 999 $JOB | cat'", [0, 1]),
        ("", "$JOB & PMI_RANK=3 $JOB", [3]),
        ("os.fork()", "RANK=1 $JOB", [1]),
        ("os.environ['RANK'] = '2'; start_child()", "PMI_RANK=2 $JOB", [2]),
        ("start_child(RANK='0'); start_child(RANK='1')", "$JOB", [0, 1]),
        ("join_group(); start_child(LOCAL_RANK='1')", "$JOB", [0, 1]),
        ("for _ in 'ab': mp.Process(target=lambda: (join_group(), time.sleep(999))).start()", "$JOB", [0, 1]),
    ],
    ids=["wrappers", "sidecar", "loader", "helper", "own-launcher", "lightning", "multiprocessing"],
)
def test_ranks_are_told_from_their_launchers_and_helpers(start, code, script, numbers):
    keeper = start(f"{code}\ntime.sleep(999)", script)

    def all_asleep():
        processes = psutil.Process(keeper).children(recursive=True)
        return sum("python" in each.name() and each.status() == "sleeping" for each in processes) >= 2

    wait_for(all_asleep)
    wait_for(lambda: [rank.rank for rank in find_ranks("tag", keeper)] == numbers)
    assert all(rank.process.is_python and rank.launched for rank in find_ranks("tag", keeper))


def test_workers_are_ranks_only_while_their_parent_joins_them(start, work):
    code = """
def work(rank):
    while rank == 5 or not os.path.exists("go"): time.sleep(0.1)
workers = [mp.Process(target=work, args=(rank,)) for rank in (4, 5)]
for worker in workers: worker.start()
workers[0].join()
time.sleep(999)
"""
    sampler = Sampler("tag", start(code))
    settled(sampler, lambda node: [rank.rank for rank in node.ranks] == [4, 5])
    (work.path / "go").touch()
    settled(sampler, lambda node: [(rank.rank, rank.wait) for rank in node.ranks] == [(0, "sleep")])


@pytest.mark.parametrize(("server_of", "wait"), [("rank", "lock"), ("another", "socket")])
def test_a_loader_that_awaits_a_server_outside_the_job_earns_the_longer_limit(start, work, server_of, wait):
    with socket.create_server(("127.0.0.1", 0)) as outside:
        code = f"""
import socket
own = socket.create_server(("127.0.0.1", 0))
address = own.getsockname() if {server_of == "rank"} else {outside.getsockname()}
if not os.fork():
    link = socket.create_connection(address); time.sleep(0.1); link.send(b"GET"); open("asked", "w")
threading.Event().wait()
"""
        sampler = Sampler("tag", start(code))
        wait_for((work.path / "asked").exists)
        settled(sampler, lambda node: node.ranks[0].wait == wait)


def test_a_program_that_is_not_python_is_an_unseen_rank(start):
    sampler = Sampler("tag", start("", "RANK=4 sleep 999"))
    (rank,) = settled(sampler, lambda node: node.ranks).ranks
    assert (rank.rank, rank.unseen) == (4, "it is not a Python process")


def test_bytes_on_a_socket_are_counted():
    with (
        socket.create_server(("127.0.0.1", 0)) as server,
        socket.create_connection(server.getsockname()) as client,
    ):
        accepted, _ = server.accept()
        name = os.readlink(f"/proc/self/fd/{client.fileno()}")
        wait_for(lambda: accepted.send(bytes(50)) and sockets.connections()[name].is_download)
        connection = sockets.connections()[name]
        accepted.close()
    assert connection.received % 50 == 0 and connection.host == "127.0.0.1"
    assert not connection.may_reach_other_ranks
    assert connection._replace(peer=bytes([10, 0, 0, 2])).may_reach_other_ranks
