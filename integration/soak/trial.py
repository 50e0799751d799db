"""Plays one scenario."""

import contextlib
import json
import os
import pty
import random
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil

from integration.slurm_support import ENDED, Lab
from integration.soak.scenarios import STEPS
from tests.support import TRAIN, Workplace

HERE = Path(__file__).parent
LAUNCHERS = {
    "python": [sys.executable, TRAIN, "--no-torch"],
    "mpirun": ["mpirun", "--oversubscribe", "-n", "2", sys.executable, TRAIN, "--no-torch", "--fault-rank=0"],
    "gloo-torchrun": ["torchrun", "--standalone", "--nproc-per-node", "2", TRAIN],
    "gloo-mpirun": ["mpirun", "--oversubscribe", "-n", "2", sys.executable, TRAIN],
}
TOOLS = ["bash", "env", "mpirun", "sh", "sleep", "ssh", "wc"]  # all that is on the PATH of a guard in Slurm
PATIENCE = 200
DAMAGE = [
    lambda data, chance: b"",
    lambda data, chance: data[: chance.randrange(len(data) + 1)],
    lambda data, chance: bytes(len(data)),
    lambda data, chance: chance.randbytes(200),
    lambda data, chance: chance.choice([b"[]", b"{}", b"null", b"[" * 100_000]),
    lambda data, chance: bytes(b ^ 1 if chance.random() < 2 / len(data) else b for b in data),
]


class Trial(Workplace):
    def __init__(self, scenario, folder, small_disk, lab):
        super().__init__(folder)
        self.scenario, self.small_disk = scenario, small_disk
        self.chance = random.Random(scenario.seed)
        self.lab = Lab(lab.folder, lab.env["SLURM_LAB_PORT"], folder)
        if scenario.has("fill_disk"):
            self.run_dir = small_disk / "run"
        self.job = self.shell = self.console = None
        self.saved_steps = [0]  # each that the checkpoint was seen to hold
        self.attempts_at_cancel = None
        self.restarts_at_cancel = None
        self.damaged = None  # what a blow last wrote
        self.timed_out = False
        self._later = []  # (when, what)
        self._asked_at = 0

    def lines(self, name):
        with contextlib.suppress(FileNotFoundError):
            return (self.path / name).read_text().split()
        return []

    def guard_process(self):
        with contextlib.suppress(psutil.Error, IndexError):
            process = psutil.Process(int(self.lines("guard.pid")[-1]))
            if process.environ().get("SOAK_SEED") == str(self.scenario.seed):
                return process
        return None

    def play(self):
        self._start()
        waiting, give_up_at = list(self.scenario.blows), time.monotonic() + PATIENCE
        while not self._has_ended() and not self.timed_out:
            now = time.monotonic()
            for blow in [blow for blow in waiting if (self.path / blow.after).exists()]:
                waiting.remove(blow)
                self._after(blow.delay, getattr(self, blow.kind))
            for due in [each for each in self._later if each[0] <= now]:
                self._later.remove(due)
                with contextlib.suppress(psutil.NoSuchProcess):
                    due[1]()
            self._watch()
            self.timed_out = now > give_up_at
            time.sleep(0.05)
        self._watch()

    def close(self):
        self.lab.cancel_all()
        super().close()
        self.close_console()
        if self.shell:
            self.shell.wait()
        if self.run_dir.is_relative_to(self.small_disk) and self.run_dir.exists():
            shutil.move(self.run_dir, self.path / "run")
        (self.small_disk / "ballast").unlink(missing_ok=True)

    def _after(self, delay, action):
        self._later.append((time.monotonic() + delay, action))

    def _command(self):
        scenario = self.scenario
        job = [*LAUNCHERS[scenario.launcher], "--out=out", f"--steps={STEPS}", "--pause=4"]
        job += [f"--fault={fault}" for fault in scenario.faults]
        job += [] if scenario.resumes else ["--no-resume", "--save-every=20"]
        options = ["--idle-limit=2s", "--max-restarts=20", "--max-requeues=20"]
        if scenario.walltime:
            options += ["--walltime=6s", "--cleanup-margin=3s", "--resumable"]
        return [str(HERE / "job.sh"), *self.argv(job, *options)]

    def _guard_variables(self):
        variables = [f"SOAK_SEED={self.scenario.seed}"]
        if self.scenario.has("jump_clock"):
            variables += [f"LD_PRELOAD={self.path.parent}/clock.so", f"SOAK_CLOCK={self.path}/clock"]
        if self.scenario.slurm:
            tools = self.path / "bin"
            tools.mkdir()
            for name in filter(shutil.which, [*TOOLS, "scancel"]):
                (tools / name).symlink_to(shutil.which(name))
            if self.scenario.slurm != "absent":
                (tools / "scontrol").symlink_to(HERE / "scontrol")
            variables.append(f"PATH={tools}:{Path(sys.executable).parent}")
        return " ".join(variables)

    def _start(self):
        scenario = self.scenario
        self.env |= {"SOAK_GUARD_VARIABLES": self._guard_variables(), "SOAK_CONSOLE": scenario.console}
        if scenario.slurm:
            self.lab.env |= self.env | {
                "SOAK_SCONTROL": scenario.slurm,
                "SOAK_REAL_SCONTROL": shutil.which("scontrol"),
            }
            script = '#!/bin/bash\nexec "$@"\n'
            (self.path / "job.sbatch").write_text(script)
            options = ["--parsable", "--requeue", "--time=30", "--output=console.log", "--open-mode=append"]
            self.job = self.lab.job(
                self.lab.run("sbatch", *options, "job.sbatch", *self._command()).stdout.strip()
            )
            return
        if scenario.console == "file":
            theirs = os.open(self.path / "console.log", os.O_WRONLY | os.O_CREAT)
        else:
            self.console, theirs = os.pipe() if scenario.console == "pipe" else pty.openpty()
            os.set_blocking(self.console, False)
        is_terminal = os.isatty(theirs)
        self.shell = subprocess.Popen(
            ["setsid", *["--ctty"] * is_terminal, *self._command()],
            stdin=theirs if is_terminal else subprocess.DEVNULL,
            stdout=theirs,
            stderr=theirs,
            cwd=self.path,
            env=self.env,
        )
        os.close(theirs)

    def _has_ended(self):
        if self.shell:
            return self.shell.poll() is not None and not self.guard_process()
        if time.monotonic() < self._asked_at + 1 or self.guard_process():
            return False
        self._asked_at = time.monotonic()
        return self.job.state in ENDED

    def _watch(self):
        if self.console is not None:
            with contextlib.suppress(OSError), open(self.path / "console.log", "ab") as log:
                log.write(os.read(self.console, 1 << 16))
        try:
            step = json.loads((self.path / "out/checkpoint.json").read_text())["step"]
        except (FileNotFoundError, ValueError):
            step = 0
        if step != self.saved_steps[-1]:
            self.saved_steps.append(step)

    def _note_cancel(self):
        if self.attempts_at_cancel is None:
            self.attempts_at_cancel = len(list(self.run_dir.glob("**/attempt-*")))
            self.restarts_at_cancel = self.job and self.job.restarts

    # The blows.

    def kill(self):
        if guard := self.guard_process():
            guard.kill()

    def corrupt(self):
        path = self.run_dir / self.chance.choice(["state.json", "state.json", "summary.json", "events.jsonl"])
        damage = self.chance.choice(DAMAGE)
        with contextlib.suppress(OSError):
            self.damaged = damage(path.read_bytes(), self.chance)
            path.write_bytes(self.damaged)

    def kill_and_corrupt(self):
        (self.path / "hold").touch()
        try:
            self.kill()
            self.corrupt()
        finally:
            (self.path / "hold").unlink()

    def fill_disk(self):
        ballast = self.small_disk / "ballast"
        with contextlib.suppress(OSError), open(ballast, "ab", buffering=0) as file:
            while True:
                file.write(bytes(1 << 16))
        self._after(self.chance.choice([1, 3, PATIENCE]), lambda: ballast.unlink(missing_ok=True))

    def jump_clock(self):
        (self.path / "clock.new").write_text(
            str(self.chance.choice([90, 7200, 400 * 86400]) * self.chance.choice([1, -1]))
        )
        (self.path / "clock.new").replace(self.path / "clock")

    def close_console(self):
        if self.console is not None:
            os.close(self.console)
            self.console = None
            if self.scenario.console == "terminal" and self.guard_process():
                self._note_cancel()

    def suspend(self):
        """As a scheduler does it: every process stops, for longer than the idle limit."""
        guard = self.guard_process()
        family = [guard, *guard.children(recursive=True)] if guard else []
        stopped = []
        for process in family:
            with contextlib.suppress(psutil.NoSuchProcess):
                if process.status() != psutil.STATUS_STOPPED:
                    process.suspend()
                    stopped.append(process)
        time.sleep(3)
        for process in stopped:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.resume()

    def cancel(self):
        if self.job:
            self.lab.cancel_all()
        else:
            self.shell.terminate()
            if guard := self.guard_process():
                guard.send_signal(signal.SIGTERM)
            elif self.shell.poll() is None:  # between two guards
                self._after(0.05, self.cancel)
                return
        self._note_cancel()

    def preempt(self):
        self.lab.run("scontrol", "requeue", "Incomplete", self.job.id, check=False)
