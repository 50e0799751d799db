"""Stopping ends the whole tree, and spares a checkpoint."""

import os
import signal

import psutil
import pytest

from tests.support import python, wait_for

STUBBORN_TREE = """
(setsid sh -c 'trap "" TERM; env -i TEST_FOLDER="$TEST_FOLDER" sleep 600 & touch deep; wait' &)
sleep 600 & kill -STOP $!
touch ready; sleep 600
"""

SAVES_ON_TERM = """
import signal, sys, time
def save(*_):
    with open('weights', 'wb', 0) as file:
        for _ in range(12):
            file.write(b'x' * 1000)
            time.sleep(0.25)
    sys.exit(0)
signal.signal(signal.SIGTERM, save)
for step in (1, 2, 3):
    print(f'step {step}/9 loss 0.5')
    time.sleep(0.1)
open('ready', 'w').close()
time.sleep(600)
"""


def start_tree(work):
    guard = work.start(["sh", "-c", STUBBORN_TREE], process_group=0)
    wait_for(lambda: (work.path / "ready").exists() and (work.path / "deep").exists())
    return guard


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGHUP])
def test_a_signal_cancels_the_run_and_leaves_nothing(work, number):
    guard = start_tree(work)
    guard.send_signal(number)
    assert guard.wait(60) == 128 + number
    assert (work.summary["outcome"], work.causes, work.processes()) == ("cancelled", ["cancelled"], [])


@pytest.mark.parametrize("kill", [os.kill, os.killpg])
def test_kill_leaves_nothing(work, kill):
    guard = start_tree(work)
    kill(guard.pid, signal.SIGKILL)
    assert guard.wait() == -signal.SIGKILL
    wait_for(lambda: not work.processes())


def test_killing_the_keeper_ends_the_run(work):
    guard = work.start(["sh", "-c", "setsid sleep 600 & touch ready; sleep 600"])
    wait_for((work.path / "ready").exists)
    next(child for child in psutil.Process(guard.pid).children() if "keeper" in str(child.cmdline())).kill()
    guard.wait(60)
    assert (work.summary["outcome"], work.processes()) == ("cancelled", [])


def test_a_save_on_cancel_is_finished_and_is_no_success(work):
    guard = work.start(python(SAVES_ON_TERM))
    wait_for((work.path / "ready").exists)
    guard.terminate()
    assert guard.wait(60) == 143
    assert (work.path / "weights").stat().st_size == 12000


def test_a_save_outlasts_the_short_grace_of_a_stalled_job(work):
    assert work.guard(python(SAVES_ON_TERM), "--stall-timeout", "2s", "--max-restarts", "0").returncode == 124
    assert ((work.path / "weights").stat().st_size, work.causes) == (12000, ["stall"])


def test_a_cancel_during_the_back_off_wins(work):
    script = "echo 'OSError: [Errno 116] Stale file handle' >&2; exit 1"
    guard = work.start(["sh", "-c", script])
    wait_for(
        lambda: (
            (work.run_dir / "summary.json").exists()
            and len(work.causes) == 2
            and work.summary["attempts"][1]["action"]
        )
    )
    guard.terminate()
    assert guard.wait(60) == 143
    assert (work.summary["outcome"], work.causes) == ("cancelled", ["storage-io"] * 2)
