"""The guard under an interactive shell, on a real pseudo-terminal."""

import os
import pty
import select
import shlex
import subprocess
import sys
import time

import pytest

from tests.support import TRAIN, wait_for


class Terminal:
    def __init__(self, work):
        self._fd, theirs = pty.openpty()
        self._unread = ""
        env = work.env | {"PS1": "ready> ", "TERM": "dumb"}
        # A suite that runs in the background inherits an ignored Ctrl-C.
        shell = ["env", "--default-signal", "setsid", "--ctty", "bash", "--norc", "-i"]
        subprocess.Popen(shell, stdin=theirs, stdout=theirs, stderr=theirs, cwd=work.path, env=env)
        os.close(theirs)
        self.expect("ready> ")

    def type(self, keys):
        os.write(self._fd, keys.encode())

    def expect(self, text):
        def has_come():
            while select.select([self._fd], [], [], 0)[0]:
                self._unread += os.read(self._fd, 65536).decode()
            return text in self._unread

        wait_for(has_come)
        self._unread = self._unread.partition(text)[2]


@pytest.fixture
def terminal(work):
    return Terminal(work)


def training(work, steps, *options):
    return shlex.join(
        work.argv([sys.executable, TRAIN, "--no-torch", "--out", "out", "--steps", steps], *options)
    )


def test_ctrl_c_cancels(work, terminal):
    terminal.type(training(work, 10000) + "\n")
    terminal.expect("step 3/")
    terminal.type("\x03")
    terminal.expect("ready> ")
    terminal.type("echo code $?\n")
    terminal.expect("code 130")
    assert (work.summary["outcome"], work.causes) == ("cancelled", ["cancelled"])


def test_time_after_ctrl_z_does_not_count(work, terminal):
    terminal.type(training(work, 60, "--stall-timeout", "4s") + "\n")
    terminal.expect("step 3/")
    terminal.type("\x1a")
    terminal.expect("Stopped")
    time.sleep(5)
    terminal.type("fg; echo code $?\n")
    terminal.expect("code 0")
    assert work.causes == ["none"]


def test_a_debugger_works_and_survives_ctrl_c(work, terminal):
    (work.path / "job.py").write_text("secret = 6\nbreakpoint()\nprint('went', 'on')\n")
    terminal.type(shlex.join(work.argv([sys.executable, "job.py"])) + "\n")
    terminal.expect("(Pdb) ")
    time.sleep(1.5)
    terminal.type("\x03")
    terminal.expect("(Pdb) ")
    terminal.type("secret * 7\n")
    terminal.expect("42")
    terminal.type("continue\n")
    terminal.expect("went on")
    terminal.expect("ready> ")
    assert work.summary["outcome"] == "succeeded"
