"""Jobs on the real Slurm of `labs/slurm-lab`. A test module imports the fixtures that it uses.

`slurm` is the lab that all tests share, named by SLURM_LAB_DIR and SLURM_LAB_PORT. A test that kills a node,
preempts or needs other settings takes `private_slurm`, a function that starts a lab for that test alone.
"""

import fcntl
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path

import pytest

from guarded_run.schedulers.scontrol import show
from tests.support import TRAIN

LAB_SCRIPT = Path(__file__).parent / "labs" / "slurm-lab"
SHARED_DIR = Path(os.environ.get("SLURM_LAB_DIR", "/tmp/slurm-lab"))
SHARED_PORT = int(os.environ.get("SLURM_LAB_PORT", "16810"))
PORTS_PER_LAB = 5
PRIVATE_LABS = 7  # on the ports just above the shared lab's
ENDED = {"COMPLETED", "FAILED", "CANCELLED", "TIMEOUT", "NODE_FAIL", "PREEMPTED", "OUT_OF_MEMORY"}


def wait_until(condition, timeout=120, explain=lambda: ""):
    """Returns the condition's first true value."""
    give_up = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < give_up, f"still waiting after {timeout}s\n{explain()}"
        time.sleep(0.4)
    return value


def undisturbed_weights(folder, steps):
    """What `jobs/train.py` ends with on two ranks."""
    torchrun = [Path(sys.executable).with_name("torchrun"), "--standalone", "--nproc-per-node=2"]
    options = [f"--out={folder}/undisturbed", f"--steps={steps}", "--step-time=0"]
    subprocess.run([*torchrun, TRAIN, *options], check=True, capture_output=True)
    return json.loads((folder / "undisturbed" / "final.json").read_text())


class Lab:
    def __init__(self, folder, port, work, extra=""):
        self.folder, self.work = folder, work
        self.jobs = []
        outside = {name: value for name, value in os.environ.items() if not name.startswith("SLURM_")}
        self.env = outside | {
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "SLURM_CONF": str(folder / "slurm.conf"),
            "SLURM_LAB_DIR": str(folder),
            "SLURM_LAB_PORT": str(port),
            "SLURM_LAB_EXTRA": extra,
            "XDG_STATE_HOME": str(work / "state"),  # each test has its own bad nodes
        }

    def run(self, *argv, check=True, timeout=120):
        done = subprocess.run(
            [str(word) for word in argv],
            env=self.env,
            cwd=self.work,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            text=True,
            timeout=timeout,
        )
        assert not check or done.returncode == 0, f"{argv}: {done.returncode}\n{done.stdout}{done.stderr}"
        return done

    def up(self):
        """Also revives a killed node."""
        self.run(LAB_SCRIPT, "up")

    def down(self):
        self.run(LAB_SCRIPT, "down")

    def submit(self, script, *options):
        """`script` is a job script's text; it runs in the test's `tmp_path`."""
        path = self.work / f"job-{len(self.jobs)}.sbatch"
        path.write_text(script if script.startswith("#!") else f"#!/bin/bash\n{script}\n")
        return self.job(self.run("sbatch", "--parsable", *options, path).stdout.strip())

    def job(self, job_id):
        """A job that something else submitted, or an array task ("7_1"). It is cancelled after the test."""
        self.jobs.append(Job(self, job_id))
        return self.jobs[-1]

    def kill_node(self, name, number=signal.SIGKILL):
        """Only in a private lab. A node's tasks live on, as when a real slurmd dies. Also for "ctl"."""
        assert self.folder != SHARED_DIR
        os.kill(int((self.folder / "run" / f"{name}.id").read_text().split()[0]), number)

    def before_scontrol(self, request, shell):
        """Runs `shell` before each such request ("requeue", "*") that a job makes of the real scontrol."""
        wrapper = self.work / "bin" / "scontrol"
        wrapper.parent.mkdir()
        hook = f'[ -z "$SLURM_JOB_ID" ] || case $1 in {request}) {shell};; esac'
        wrapper.write_text(f'#!/bin/bash\n{hook}\nexec {shutil.which("scontrol")} "$@"\n')
        wrapper.chmod(0o755)
        self.env["PATH"] = f"{wrapper.parent}:{self.env['PATH']}"

    def cancel_all(self):
        if self.jobs:
            self.run("scancel", "--quiet", *(job.id for job in self.jobs), check=False)


class Job:
    def __init__(self, lab, job_id):
        self.lab, self.id = lab, job_id
        self.run_dir = lab.work / "guarded-runs" / f"slurm-{job_id}"

    def show(self):
        """The fields of `scontrol show job` that have a value; times are seconds since the epoch."""
        return show(self.lab.env, "job", self.id)[0]

    @property
    def state(self):
        return self.show()["JobState"]

    @property
    def restarts(self):
        return int(self.show()["Restarts"])

    def log(self):
        with suppress(FileNotFoundError, KeyError):
            return Path(self.show()["StdOut"]).read_text(errors="replace")
        return ""

    def summary(self):
        return json.loads((self.run_dir / "summary.json").read_text())

    def cancel(self):
        self.lab.run("scancel", self.id)

    def wait_for(self, condition, timeout=120):
        return wait_until(condition, timeout, lambda: f"{self.show()}\n{self.log()[-6000:]}")

    def wait_for_log(self, text, count=1, timeout=120):
        self.wait_for(lambda: self.log().count(text) >= count, timeout)

    def wait(self, timeout=200):
        """Until it has ended for good. Returns its state."""
        return self.wait_for(lambda: (state := self.state) in ENDED and state, timeout)


@pytest.fixture
def slurm(tmp_path):
    lab = Lab(SHARED_DIR, SHARED_PORT, tmp_path)
    running = (SHARED_DIR / "run" / "ctl.id").exists()
    assert running, f"no Slurm lab in {SHARED_DIR}; start one with: {LAB_SCRIPT} up"
    yield lab
    lab.cancel_all()


@pytest.fixture
def private_slurm(tmp_path):
    with ExitStack() as stack:

        def start(extra="", gpus=0):
            """`extra` is more lines for slurm.conf."""
            port = _reserve_ports(stack)
            # Not under tmp_path: munge wants every parent searchable by all.
            folder = Path(tempfile.mkdtemp(prefix="slurm-lab-"))
            folder.chmod(0o755)
            stack.callback(shutil.rmtree, folder)
            # The cgroups of all labs share one tree, where they are named by job id.
            lab = Lab(folder, port, tmp_path, f"FirstJobId={port * 100}\n{extra}")
            lab.env["SLURM_LAB_GPUS"] = str(gpus)
            stack.callback(lab.down)
            lab.up()
            return lab

        yield start


def _reserve_ports(stack):
    slots = itertools.cycle(range(1, PRIVATE_LABS + 1))
    while True:
        port = SHARED_PORT + next(slots) * PORTS_PER_LAB
        with ExitStack() as attempt, suppress(BlockingIOError):
            lock = attempt.enter_context(Path(tempfile.gettempdir(), f"slurm-lab-{port}.lock").open("w"))
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            stack.push(attempt.pop_all())
            return port
        time.sleep(0.1)
