"""A real shell, and a child of it that keeps it alive."""

import signal
import subprocess
import sys

import psutil
import pytest

from tests.support import wait_for

CHILD = """
import os, signal, sys
from guarded_run.schedulers.job_script import keep_alive
signal.signal(signal.SIGTERM, lambda *_: os.write(1, b"told\\n"))
print(keep_alive(os.getppid(), lambda: sys.argv[1] == "ending"), flush=True)
sys.stdin.read()
"""


@pytest.fixture
def script():
    started = []

    def start(before="", state="ending"):
        text = f'{before}\n"$0" -c "$1" {state}\necho the next line'
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        started.append(subprocess.Popen(["bash", "-c", text, sys.executable, CHILD], text=True, **pipes))
        # Where the system forbids it, there is nothing to keep alive.
        if started[-1].stdout.readline() != "True\n":
            pytest.skip("this system does not let a process trace its parent")
        return started[-1]

    yield start
    for shell in started:
        shell.kill()
        shell.stdin.close()
        shell.wait()


@pytest.mark.parametrize(("before", "last_words"), [("", ""), ("trap 'echo bye' EXIT", "bye\n")])
def test_term_reaches_the_guard_and_ends_the_script_only_after_it(script, before, last_words):
    shell = script(before)
    shell.terminate()
    assert shell.stdout.readline() == "told\n"
    assert psutil.Process(shell.pid).status() == psutil.STATUS_TRACING_STOP
    shell.stdin.close()
    assert (shell.stdout.read(), shell.wait()) == (last_words, -signal.SIGTERM)


@pytest.mark.parametrize(("state", "told"), [("ending", "told\n"), ("running", "")])
def test_a_scripts_own_trap_runs_and_only_the_jobs_end_is_passed_on(script, state, told):
    shell = script("trap 'echo trapped; exit 3' TERM", state)
    shell.terminate()
    if told:
        assert shell.stdout.readline() == told
    shell.stdin.close()
    assert (shell.stdout.read(), shell.wait()) == ("trapped\n", 3)


def test_other_signals_and_a_suspension_are_as_ever(script):
    shell = script("trap 'echo warned' USR1")
    for number in (signal.SIGUSR1, signal.SIGSTOP):
        shell.send_signal(number)
    wait_for(
        lambda: psutil.Process(shell.pid).status() in (psutil.STATUS_STOPPED, psutil.STATUS_TRACING_STOP)
    )
    shell.send_signal(signal.SIGCONT)
    shell.stdin.close()
    assert (shell.stdout.read(), shell.wait()) == ("warned\nthe next line\n", 0)
