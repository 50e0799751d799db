"""Runs the installed `guarded-run` command, as both suites do."""

import contextlib
import json
import os
import subprocess
import sys
import time
from pathlib import Path

import psutil

ROOT = Path(__file__).parent.parent
TRAIN = str(ROOT / "integration" / "jobs" / "train.py")
GUARD = str(Path(sys.executable).with_name("guarded-run"))
MARK = "TEST_FOLDER"  # a variable that every process of a test inherits


def wait_for(condition, timeout=60):
    give_up_at = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < give_up_at, "timed out"
        time.sleep(0.05)
    return result


def python(code):
    return [sys.executable, "-c", code]


class Workplace:
    """A folder to run guards in, apart from the user's settings and state."""

    def __init__(self, path):
        self.path = path
        self.run_dir = path / "run"
        inherited = {
            k: v for k, v in os.environ.items() if not k.startswith(("GUARDED_RUN_", "SLURM_", "PBS_"))
        }
        self.env = inherited | {
            MARK: str(path),
            "PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}",
            "XDG_CONFIG_HOME": str(path / "xdg-config"),
            "XDG_STATE_HOME": str(path / "xdg-state"),
            "OMP_NUM_THREADS": "1",
            "OMPI_ALLOW_RUN_AS_ROOT": "1",
            "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        }

    def argv(self, command, *options):
        return [GUARD, "--run-dir", str(self.run_dir), *options, "--", *map(str, command)]

    def start(self, command, *options, **popen):
        return subprocess.Popen(self.argv(command, *options), **{"cwd": self.path, "env": self.env, **popen})

    def guard(self, command, *options, **popen):
        return self.call(self.argv(command, *options), **popen)

    def call(self, argv, **popen):
        defaults = {"cwd": self.path, "env": self.env, "capture_output": True, "text": True, "timeout": 240}
        return subprocess.run(argv, **defaults | popen)

    @property
    def summary(self):
        return json.loads((self.run_dir / "summary.json").read_text())

    @property
    def causes(self):
        return [attempt["cause"] for attempt in self.summary["attempts"]]

    def processes(self):
        """The living ones that were started from here."""
        found = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.environ().get(MARK) == str(self.path):
                    found.append(process)
        return found

    def close(self):
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                process.kill()
