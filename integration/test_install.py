"""Installed outside the checkout, the command runs the main job."""

import subprocess
import sys

import pytest

from tests.support import ROOT, TRAIN


def from_wheel(folder):
    subprocess.run([sys.executable, "-m", "build", "--wheel", "--outdir", folder, ROOT], check=True)
    return str(next(folder.glob("*.whl")))


def from_git(folder):
    return f"git+{ROOT.as_uri()}"


@pytest.mark.parametrize("source", [from_wheel, from_git])
def test_an_installed_guard_recovers_a_torchrun_job(work, source):
    venv = work.path / "venv"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", venv], check=True)
    pip = [sys.executable, "-m", "pip", "--python", venv / "bin/python"]
    subprocess.run([*pip, "install", "-q", "--no-compile", source(work.path)], check=True)
    job = ["torchrun", "--standalone", "--nproc-per-node", "2", TRAIN, "--out", "out", "--fault", "linger@8"]
    done = work.call([venv / "bin/guarded-run", *work.argv(job)[1:]])
    assert done.returncode == 0, done.stderr
    assert [(a["cause"], a["rank"]) for a in work.summary["attempts"]] == [("user-error", 1), ("none", None)]
