"""Jobs and commands as people write them, and what the guard tells those people."""

import subprocess

import psutil
import pytest

from guarded_run.process.tree import is_alive, kill_below
from tests.support import python, wait_for

COUNTS_FROM_ONE = """
import os, time
again = os.environ["GUARDED_RUN_ATTEMPT"] != "1"
if again: print({said!r})
for step in range(1, 31):
    print(f"step {{step}} loss 0.5"); time.sleep(0.1 * again)
    if step == 20: print("Saved checkpoint to last.pt")
assert again, "bad sample"
"""


@pytest.mark.parametrize(
    ("said", "cause"),
    [
        ("Resuming training from snapshot", "none"),
        ("=> loaded checkpoint 'last.pt'", "none"),
        ("Not resuming from last.pt", "did-not-resume"),
        ("Resuming from step 0", "did-not-resume"),
    ],
)
def test_a_job_that_says_it_resumed_may_count_from_one(work, said, cause):
    done = work.guard(python(COUNTS_FROM_ONE.format(said=said)))
    assert work.causes == ["user-error", cause]
    assert ("What had ended attempt 1: user-error" in done.stderr) == (cause != "none")
    assert "rank not known" not in done.stderr


def test_the_quick_kill_reaches_grandchildren_and_spares_the_root(work):
    script = "sh -c 'setsid sleep 600; :'; read line"
    with subprocess.Popen(["sh", "-c", script], stdin=subprocess.PIPE, env=work.env) as root:
        below = wait_for(lambda: len(found := psutil.Process(root.pid).children(True)) == 2 and found)
        assert kill_below(root.pid) == {process.pid for process in below}
        wait_for(lambda: not any(map(is_alive, below)))
        assert root.poll() is None


def test_an_epoch_s_unprinted_last_batches_are_no_early_exit(work):
    job = "for e in 1, 2:\n for b in 100, 200, 300: print(f'Epoch [{e}/2], Step [{b}/391], Loss: 0.5')"
    assert work.guard(python(job)).stderr == ""


@pytest.mark.parametrize(
    ("program", "advice"),
    [
        ("python t.py", "leave out the quotes"),
        ("A=1", "env NAME=value"),
        ("t.py", "python t.py"),
        ("no", "PATH"),
    ],
)
def test_a_command_that_cannot_start_gets_fitting_advice(work, program, advice):
    (work.path / "t.py").touch()
    done = work.guard([program])
    assert done.returncode == 127
    assert advice in work.summary["attempts"][0]["advice"][0]


def test_a_resumable_job_at_its_limit_is_told_to_run_again(work):
    done = work.guard(["sleep", "600"], "--resumable", "--walltime", "20s", "--cleanup-margin", "17s")
    assert done.returncode == 75
    assert "Run the command again" in done.stderr
