"""The units, by systemd's own checker and under a real user manager."""

import json
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import pytest

from integration.batch_support import LABS, TRAINING
from tests.support import GUARD, ROOT

UNITS = sorted((ROOT / "systemd").glob("*.service"))
JOBS = {
    "fails": f"-- {TRAINING}-fails --fault exception@0",
    "stalls": f"--stall-timeout 1s --max-restarts 0 -- {TRAINING}-stalls --fault lock@4",
    "mistyped": "--no-such-option -- true",
    "limited": f"--resumable --walltime 6s -- {TRAINING}-limited --steps 140",
    "killed": f"--resumable -- {TRAINING}-killed --steps 100",
    "stopped": f"-- {TRAINING}-stopped --steps 9000",
}
STORY = """
systemctl --user start guarded-run-daemon
for job in fails stalls mistyped limited killed stopped; do systemctl --user start guarded-run@$job; done
until [ -e out-killed/checkpoint.json -a -e out-stopped/checkpoint.json ]; do sleep 0.2; done
systemctl --user kill --kill-who=main -s KILL guarded-run@killed
systemctl --user stop guarded-run@stopped
while systemctl --user list-units 'guarded-run@*' --state=active,activating,deactivating | grep -q job; do
    sleep 0.5
done
for unit in @fails @stalls @mistyped -daemon; do
    systemctl --user show -p ActiveState,ExecMainStatus,NRestarts guarded-run$unit | sort | xargs
done
systemctl --user show -p StatusText guarded-run-daemon
"""


@pytest.mark.parametrize("manager", ["--user", "--system"])
def test_the_units_pass_systemds_checker(manager, tmp_path):
    argv = ["systemd-analyze", "verify", manager, "--recursive-errors=no", *UNITS]
    done = subprocess.run(
        argv, env=os.environ | {"XDG_RUNTIME_DIR": str(tmp_path)}, capture_output=True, text=True
    )
    assert (len(UNITS), done.returncode) == (2, 0), done.stderr


def test_the_guard_notifies_and_its_job_cannot(work):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0{work.path.name}-{os.getpid()}")
        manager.settimeout(60)
        work.env |= {"NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode(), "WATCHDOG_USEC": "1000000"}
        job = f'echo "[$NOTIFY_SOCKET$WATCHDOG_USEC]"; exec {TRAINING} --steps 60'
        guard = work.start(["sh", "-c", job], stdout=subprocess.PIPE, text=True)
        heard = list(iter(lambda: manager.recv(999).decode(), "STOPPING=1"))
    assert guard.communicate(timeout=60)[0].startswith("[]\n")
    assert heard[0] == "READY=1" and heard.count("WATCHDOG=1") > 1
    assert any(message.startswith("STATUS=") and "step" in message for message in heard)


@pytest.mark.long  # it needs a cgroup of its own
def test_systemd_restarts_only_what_the_guard_has_not_given_up():
    with tempfile.TemporaryDirectory() as folder:
        home = Path(folder)
        for path in (".config/systemd/user", ".config/guarded-run/jobs", ".local/bin"):
            (home / path).mkdir(parents=True)
        (home / ".local/bin/guarded-run").symlink_to(GUARD)
        for unit in UNITS:
            shutil.copy(unit, home / ".config/systemd/user")
        for name, words in JOBS.items():
            (home / f".config/guarded-run/jobs/{name}.sh").write_text(f"exec guarded-run {words}\n")
        subprocess.run(["chown", "-hR", "nobody", home], check=True)
        argv = [LABS / "systemd-lab", home, "bash", "-c", STORY]
        done = subprocess.run(argv, capture_output=True, text=True, timeout=200)
        summaries = {
            path.parent.name: json.loads(path.read_text())
            for path in home.glob("guarded-runs/*/summary.json")
        }

    assert done.stdout.splitlines() == [
        "ActiveState=failed ExecMainStatus=1 NRestarts=0",
        "ActiveState=failed ExecMainStatus=124 NRestarts=0",
        "ActiveState=failed ExecMainStatus=125 NRestarts=0",
        "ActiveState=active ExecMainStatus=0 NRestarts=0",
        "StatusText=watching 0 job(s)",
    ], done.stderr
    assert (summaries["limited"]["outcome"], summaries["limited"]["attempts"][0]["cause"]) == (
        "succeeded",
        "walltime",
    )
    assert (summaries["killed"]["outcome"], summaries["killed"]["attempts"][0]["ended_by"]) == (
        "succeeded",
        "lost",
    )
    assert summaries["stopped"]["outcome"] == "cancelled"
