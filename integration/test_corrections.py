"""Corrections and the rules on restarting, under real launchers."""

import json
import resource
import socket
import subprocess
import sys

import pytest

from integration.slurm_support import slurm  # noqa: F401
from tests.support import ROOT, TRAIN, python

STAND_IN = str(ROOT / "integration" / "jobs" / "gpu_stand_in.py")
MPIRUN = ["mpirun", "--oversubscribe"]
TOKEN = "hf_" + "a1B2" * 8


def diffs(work):
    corrections = (one for attempt in work.summary["attempts"] for one in attempt["corrections"])
    return [line for correction in corrections for line in correction["diff"]]


def test_too_many_ranks_get_the_declared_layout(work):
    job = [sys.executable, STAND_IN, "--access_token", TOKEN, "--devices=2", "--num_nodes=1"]
    done = work.guard([*MPIRUN, "-np", "6", *job])
    assert (done.returncode, work.causes) == (0, ["gpu-mapping", "none"])
    assert diffs(work) == ["- -np 6", "+ -np 2", "+ --map-by ppr:2:node"]
    assert "step 5/5 loss 0.200 on 2 ranks" in done.stdout
    assert "-np 2 --map-by ppr:2:node" in work.summary["next_command"]
    assert TOKEN not in done.stderr + json.dumps(work.summary)


def test_a_script_is_left_as_it_is_and_the_edit_is_printed(work):
    script = work.path / "job.sh"
    script.write_text(text := f"mpirun --oversubscribe -np 3 {sys.executable} {STAND_IN} --devices 2\n")
    assert work.guard(["bash", "job.sh"]).returncode != 0
    assert (work.causes, script.read_text()) == (["gpu-mapping"], text)
    assert "In job.sh, line 1, change `-np 3` to `-np 2" in (work.run_dir / "summary.md").read_text()


def hang(work, link, *options, launcher=(*MPIRUN, "-np", "2", sys.executable)):
    return work.guard([*launcher, STAND_IN, "--link", link], *options)


def test_a_first_collective_hang_over_pcie_is_cured(work):
    done = hang(work, "blocked-pcie", launcher=["torchrun", "--nproc-per-node=2"])
    assert (done.returncode, work.causes, diffs(work)) == (0, ["stall", "none"], ["+ NCCL_P2P_DISABLE=1"])
    assert work.summary["next_command"].startswith("NCCL_P2P_DISABLE=1 torchrun")


def test_a_hang_over_nvlink_gets_no_such_change(work):
    assert hang(work, "nvlink", "--stall-timeout", "15s").returncode == 0
    assert (work.causes, diffs(work)) == (["stall", "none"], [])


def test_a_change_that_did_not_help_is_taken_back(work):
    done = hang(work, "dead", "--stall-timeout", "10s", "--max-restarts", "2")
    assert (done.returncode, diffs(work)) == (124, ["+ NCCL_P2P_DISABLE=1", "- NCCL_P2P_DISABLE=1"])
    assert "via P2P" in (work.run_dir / "attempt-3" / "output.log").read_text()


def test_a_taken_port_is_replaced_inside_bash_c(work):
    with socket.create_server(("127.0.0.1", 0)) as server:
        port = server.getsockname()[1]
        script = (
            f'torchrun --master_addr 127.0.0.1 --master_port="{port}" {TRAIN} --out out --steps 3 --no-torch'
        )
        done = work.guard(["bash", "-c", script])
    assert (done.returncode, work.causes) == (0, ["port-in-use", "none"])
    new = diffs(work)[1].removeprefix("+ --master_port=")
    assert work.summary["attempts"][1]["command"][2] == script.replace(f'"{port}"', f'"{new}"')
    assert f"port {port} is taken" in done.stderr


def test_the_limit_on_open_files_is_raised(work):
    def lower_limit():
        resource.setrlimit(resource.RLIMIT_NOFILE, (256, 1024))

    done = work.guard(python("files = [open('/dev/null') for _ in range(600)]"), preexec_fn=lower_limit)
    assert (done.returncode, diffs(work)) == (0, ["- ulimit -Sn 256", "+ ulimit -Sn 1024"])
    pasted = subprocess.run(["bash", "-c", work.summary["next_command"]], preexec_fn=lower_limit)
    assert pasted.returncode == 0


def test_a_user_s_correction_from_toml(work):
    (work.path / "guarded-run.toml").write_text(
        '[[corrections]]\nname = "eager"\ncause = "user-error"\n'
        'matches = "EAGER"\nvariables = { EAGER = "1" }\n'
    )
    done = work.guard(python("import os; os.environ['EAGER']"))
    assert (done.returncode, diffs(work)) == (0, ["+ EAGER=1"])


def test_a_script_that_starts_over_is_stopped_with_its_checkpoint_intact(work):
    job = [TRAIN, "--out", "out", "--no-torch", "--no-resume", "--step-time", "0.3", "--save-every", "10"]
    done = work.guard([sys.executable, *job, "--fault", "sigkill@23"])
    assert (done.returncode, work.causes[1:]) == (124, ["did-not-resume"])
    assert json.loads((work.path / "out" / "checkpoint.json").read_text())["step"] == 20


def test_an_exit_short_of_the_last_step_gets_a_note(work):
    done = work.guard(python("for step in range(1, 9): print(f'step {step}/100 loss 1.0')"))
    assert done.returncode == 0
    assert any("8" in note and "100" in note for note in work.summary["notes"])


@pytest.mark.long
@pytest.mark.timeout(900)
def test_a_long_run_that_is_not_known_to_resume_is_not_restarted(work):
    job = [
        TRAIN,
        "--out",
        "out",
        "--no-torch",
        "--steps",
        "700",
        "--step-time",
        "1",
        "--fault",
        "exception@620",
    ]
    done = work.guard([sys.executable, *job], timeout=850)
    assert (done.returncode, work.causes) == (1, ["user-error"])
    assert "--resumable" in work.summary["attempts"][0]["reason"]


def test_srun_s_tasks_get_the_declared_layout(slurm):  # noqa: F811
    job = slurm.submit(
        f"guarded-run -- srun --overcommit python {STAND_IN} --devices 1 --num_nodes 2 --installed 1",
        *("--nodes=2", "--ntasks-per-node=2", "--overcommit"),
    )
    assert job.wait() == "COMPLETED", job.log()
    assert [attempt["cause"] for attempt in job.summary()["attempts"]] == ["gpu-mapping", "none"]
    assert "on 2 ranks" in job.log()
