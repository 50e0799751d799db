"""Real guards, started with the variables that srun gives its tasks."""

import signal
import subprocess

import pytest

from tests.support import python, wait_for

# It runs until the file `end` exists; `struck` is the code that a task runs at step 3.
JOB = """
import os, pathlib, signal, socket, sys, time
task, attempt = int(os.environ["SLURM_PROCID"]), int(os.environ["GUARDED_RUN_ATTEMPT"])
pathlib.Path(f"started-{{task}}-{{attempt}}").write_text(" ".join(sys.argv[1:]))
{setup}
step = 0
while not os.path.exists("end"):
    step += 1
    if task == 0:
        print(f"step {{step}} loss 0.5")
    if step == 3:
        {struck}
    time.sleep(0.05)
pathlib.Path(f"finished-{{task}}-{{attempt}}").touch()
"""
RESET = "[gloo/transport/tcp/pair.cc:537] Read error [10.0.0.1]:2: Connection reset by peer"
CONNECT = """
if task == 0:
    server = socket.create_server(("127.0.0.1", 0))
    pathlib.Path(f"port-{attempt}").write_text(str(server.getsockname()[1]))
    link = server.accept()
else:
    while not ((port := pathlib.Path(f"port-{attempt}")).exists() and port.read_text()):
        time.sleep(0.05)
    link = socket.create_connection(("127.0.0.1", int(port.read_text())))
"""


@pytest.fixture
def start(work):
    def start(index, *options, setup="", struck="pass", declared=True, command=None):
        env = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": "2", "SLURM_PROCID": str(index)}
        env |= {"SLURMD_NODENAME": f"n{index + 1}", "WORLD_SIZE": "2" if declared else ""}
        command = command or python(JOB.format(setup=setup, struck=struck))
        with (work.path / f"out-{index}").open("w") as out, (work.path / f"err-{index}").open("w") as err:
            return work.start(command, *options, env=work.env | env, stdout=out, stderr=err)

    return start


def names(work, pattern):
    return sorted(path.name for path in work.path.glob(pattern))


def await_file(work, *files):
    wait_for(lambda: all((work.path / name).exists() for name in files), 90)


def finish(work, *guards):
    (work.path / "end").touch()
    return [guard.wait(90) for guard in guards]


def test_a_follower_relays_its_bytes_unchanged_and_task_0_records_them(work, start):
    command = ["sh", "-c", r'printf "out $SLURM_PROCID\377\r"; echo "err $SLURM_PROCID" >&2']
    assert finish(work, start(0, command=command), start(1, command=command)) == [0, 0]
    assert (work.path / "out-1").read_bytes() == b"out 1\xff\r"
    assert (work.path / "err-1").read_bytes() == b"err 1\n"
    assert (work.path / "out-0").read_bytes() == b"out 0\xff\r"
    assert b"err 1" in (work.run_dir / "attempt-1" / "output.log").read_bytes()


@pytest.mark.parametrize("culprit", [0, 1])
def test_a_crash_is_named_before_the_broken_connection_that_it_causes(work, start, culprit):
    struck = f"""if attempt == 1:
            if task == {culprit}: os.kill(os.getpid(), signal.SIGSEGV)
            (link if task else link[0]).recv(1)
            raise RuntimeError({RESET!r})"""
    guards = [start(index, setup=CONNECT, struck=struck) for index in range(2)]
    await_file(work, "started-0-2", "started-1-2")
    assert finish(work, *guards) == [0, 0]
    first = work.summary["attempts"][0]
    assert (first["cause"], first["rank"], first["host"]) == ("native-crash", culprit, f"n{culprit + 1}")
    assert names(work, "finished-*") == ["finished-0-2", "finished-1-2"]


def test_every_task_gets_the_same_correction_in_its_own_command(work, start):
    torchrun = work.path / "torchrun"
    torchrun.write_text(
        '#!/bin/sh\necho "$@" > argv-$SLURM_PROCID-$GUARDED_RUN_ATTEMPT\n'
        "[ $GUARDED_RUN_ATTEMPT = 2 ] && exit 0; [ $SLURM_PROCID = 1 ] && exec sleep 600\n"
        "echo 'torch.distributed.DistNetworkError: The server socket has failed to listen on any local "
        "network address. port: 12345, useIpv6: false, code: -98, name: EADDRINUSE, "
        "message: address already in use'; exit 1"
    )
    torchrun.chmod(0o755)
    launch = f"{torchrun} --nnodes 2 --node_rank {{}} --master_addr n1 --master_port 12345 train.py"
    assert finish(work, *(start(index, command=launch.format(index).split()) for index in range(2))) == [0, 0]
    first, second = ((work.path / f"argv-{index}-2").read_text() for index in range(2))
    assert "12345" not in first
    assert second == first.replace("--node_rank 0", "--node_rank 1")


def test_a_follower_that_fails_after_task_0_has_succeeded_fails_the_run(work, start):
    command = ["sh", "-c", "[ $SLURM_PROCID = 0 ] || { sleep 1; exit 7; }"]
    assert finish(work, start(0, command=command), start(1, command=command)) == [7, 7]
    assert (work.summary["outcome"], work.summary["attempts"][0]["host"]) == ("failed", "n2")


def test_term_to_a_follower_cancels_the_run(work, start):
    guards = [start(0), start(1)]
    await_file(work, "started-0-1", "started-1-1")
    guards[1].terminate()
    assert [guard.wait(60) for guard in guards] == [143, 143]
    assert work.causes == ["cancelled"]
    assert not work.processes()


def test_a_follower_outlives_task_0s_guard(work, start):
    leader, follower = start(0), start(1)
    await_file(work, "started-0-1", "started-1-1")
    leader.kill()
    with pytest.raises(subprocess.TimeoutExpired):
        follower.wait(6)
    assert finish(work, follower) == [0]
    assert names(work, "finished-1-*") == ["finished-1-1"]


def test_a_lost_follower_is_named_once_the_job_waits_for_it(work, start):
    struck = "while not os.path.exists('end'): time.sleep(0.05)"
    leader, follower = start(0, struck=struck), start(1, struck=struck)
    await_file(work, "started-0-1", "started-1-1")
    wait_for(lambda: "step 3" in (work.path / "out-0").read_text())
    with pytest.raises(subprocess.TimeoutExpired):
        follower.wait(2)
    follower.kill()
    assert leader.wait(90) == 124
    assert [(a["cause"], a["host"]) for a in work.summary["attempts"]] == [("node-failure", "n2")]
    assert not work.processes()


def test_a_frozen_follower_does_not_end_a_job_that_advances(work, start):
    leader, follower = start(0), start(1)
    await_file(work, "started-0-1", "started-1-1")
    follower.send_signal(signal.SIGSTOP)
    with pytest.raises(subprocess.TimeoutExpired):
        leader.wait(25)
    follower.send_signal(signal.SIGCONT)
    assert finish(work, leader, follower) == [0, 0]
    assert work.causes == ["none"]


def test_a_follower_starts_without_task_0s_guard_and_obeys_when_it_comes(work, start):
    follower = start(1)
    await_file(work, "started-1-1")
    leader = start(0, struck="assert attempt == 2")
    await_file(work, "started-0-2", "started-1-2")
    assert finish(work, leader, follower) == [0, 0]
    assert "no word from task 0's guard" in (work.path / "err-1").read_text()
    assert names(work, "finished-*") == ["finished-0-2", "finished-1-2"]


def test_a_folder_that_is_not_shared_costs_only_the_supervision(work, start):
    guards = [start(0), start(1, "--run-dir", "elsewhere")]
    await_file(work, "started-0-1", "started-1-1")
    wait_for(lambda: "shared by all nodes" in (work.path / "err-0").read_text())
    assert finish(work, *guards) == [0, 0]
    assert names(work, "finished-*") == ["finished-0-1", "finished-1-1"]


def test_connected_tasks_restart_together(work, start):
    struck = """if (task, attempt) == (1, 1):
            orders = next(pathlib.Path("run").rglob("head.json"))
            while b"one_job" not in orders.read_bytes(): time.sleep(0.05)
            time.sleep(4)  # until its own guard has read that too
            raise ValueError("bad batch")"""
    guards = [start(index, setup=CONNECT, struck=struck, declared=False) for index in range(2)]
    await_file(work, "started-0-2", "started-1-2")
    assert finish(work, *guards) == [0, 0]
    assert work.causes == ["user-error", "none"]


@pytest.mark.parametrize("failing", [0, 1])
def test_unconnected_tasks_have_a_fate_each(work, start, failing):
    guards = [start(index, struck=f"if task == {failing}: sys.exit(3)", declared=False) for index in range(2)]
    assert guards[failing].wait(60) == 3
    with pytest.raises(subprocess.TimeoutExpired):
        guards[1 - failing].wait(2)
    assert finish(work, guards[1 - failing]) == [0]
    assert names(work, "started-*") == ["started-0-1", "started-1-1"]


def test_observing_guards_end_nothing(work, start):
    guards = [start(index, "--observe", struck="if task == 0: sys.exit(3)") for index in range(2)]
    assert guards[0].wait(60) == 3
    with pytest.raises(subprocess.TimeoutExpired):
        guards[1].wait(2)
    assert finish(work, guards[1]) == [0]


def test_one_step_may_run_two_guards_in_turn(work, start):
    for word in ("first", "second"):
        guards = [start(index, command=["echo", word]) for index in (1, 0)]
        assert finish(work, *guards) == [0, 0]
        assert (work.path / "out-1").read_text() == f"{word}\n"
        assert (work.path / "err-1").read_text() == ""


def test_unconnected_tasks_stop_together_at_the_time_limit(work, start):
    setup = "signal.signal(signal.SIGUSR1, lambda *_: pathlib.Path(f'saved-{task}').touch())"
    options = "--resumable", "--walltime", "20s", "--cleanup-margin", "8s", "--checkpoint-signal", "USR1"
    guards = [start(index, *options, setup=setup, declared=False) for index in range(2)]
    assert [guard.wait(60) for guard in guards] == [75, 75]
    assert names(work, "saved-*") == ["saved-0", "saved-1"]


def test_a_lost_follower_is_named_before_the_broken_connection_that_it_causes(work, start):
    struck = f"(link if task else link[0]).recv(1); raise RuntimeError({RESET!r})"
    leader, follower = (start(index, setup=CONNECT, struck=struck) for index in range(2))
    await_file(work, "started-0-1", "started-1-1")
    with pytest.raises(subprocess.TimeoutExpired):
        follower.wait(2)
    follower.kill()
    assert leader.wait(90) != 0
    assert [(a["cause"], a["host"]) for a in work.summary["attempts"]] == [("node-failure", "n2")]


@pytest.mark.long
def test_a_follower_that_task_0_gave_up_on_keeps_its_own_exit_code(work, start):
    struck = (
        "if task == 0: break\n        while not os.path.exists('end'): time.sleep(0.05)\n        sys.exit(9)"
    )
    leader, follower = start(0, struck=struck), start(1, struck=struck)
    await_file(work, "started-1-1")
    follower.send_signal(signal.SIGSTOP)
    assert leader.wait(90) == 0
    follower.send_signal(signal.SIGCONT)
    with pytest.raises(subprocess.TimeoutExpired):
        follower.wait(3)
    assert finish(work, follower) == [9]
