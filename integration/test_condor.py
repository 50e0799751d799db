"""The guard, `submit` and the daemon on a real HTCondor pool."""

# ruff: noqa: F811

import json
from itertools import pairwise
from pathlib import Path

import pytest

from integration.batch_support import TRAINING, condor  # noqa: F401
from tests.support import GUARD

SHARED = ("should_transfer_files = NO",)
SANDBOX = ("should_transfer_files = YES", "transfer_checkpoint_files = out", "transfer_output_files = out")
GUARDED = f"exec guarded-run --resumable --checkpoint-signal USR1 -- {TRAINING}"
HOG = """import os, time
print("step 1/2 loss 1.0", flush=True)
ballast = b"x" * (300 << 20)
time.sleep(0 if "Memory = 512" in open(os.environ["_CONDOR_MACHINE_AD"]).read() else 200)
"""


def traced(condor):
    """A line of the job script that notes each start: the folder, the machine and the memory."""
    ad = '$(grep -E "^(Machine|Memory) =" $_CONDOR_MACHINE_AD | sort | cut -d= -f2 | xargs)'
    return f'echo "$PWD {ad}" >> {condor.path}/starts'


def starts(condor):
    path = condor.path / "starts"
    return [line.split() for line in path.read_text().splitlines()] if path.exists() else []


def assert_progress_was_kept(summary):
    attempts = [attempt for attempt in summary["attempts"] if attempt["last_step"]]
    assert len(attempts) > 1
    for before, after in pairwise(attempts):
        assert after["first_step"] > before["last_step"] - 6 and after["first_step"] > before["first_step"]


@pytest.mark.parametrize("files", [SHARED, SANDBOX], ids=["shared", "sandbox"])
def test_a_job_outlives_its_execute_limit_and_a_vacate(condor, files):
    job = f"{GUARDED} --steps 300 --step-time 0.1".replace("--resumable", "--resumable --cleanup-margin 10s")
    condor.submit_job(f"{traced(condor)}\n{job}", *files, "allowed_execute_duration = 22")
    condor.wait_for(lambda: len(starts(condor)) == 2)
    folder = Path(starts(condor)[1][0])
    at_checkpoint_exit = condor.saved_step(folder)
    condor.wait_for(lambda: condor.saved_step(folder) > at_checkpoint_exit + 10)
    condor.run("condor_vacate_job", condor.job_id)
    condor.wait_until_gone()

    assert condor.summary["outcome"] == "succeeded"
    assert condor.causes[:2] == ["walltime", "preempted"]
    assert_progress_was_kept(condor.summary)
    assert json.loads((condor.path / "out" / "final.json").read_text())["step"] == 300
    assert condor.run("condor_history", condor.job_id, "-limit", 1, "-af", "NumHolds").strip() == "undefined"


def test_a_sandbox_with_no_lists_outlives_the_limit_of_the_whole_job(condor):
    job = f"{GUARDED} --steps 270 --step-time 0.1".replace(
        "exec guarded-run", "guarded-run --cleanup-margin 12s"
    )
    ending = "code=$?; cp guarded-runs/*/summary.json .; exit $code"
    condor.submit_job(f"{traced(condor)}\n{job}\n{ending}", SANDBOX[0], "allowed_job_duration = 25")
    condor.wait_until_gone()

    summary = json.loads((condor.path / "summary.json").read_text())
    assert (summary["outcome"], summary["attempts"][0]["cause"]) == ("succeeded", "walltime")
    assert_progress_was_kept(summary)
    assert len({folder for folder, _, _ in starts(condor)}) > 1


def test_condor_rm_ends_it(condor):
    condor.submit_job(f"{traced(condor)}\n{GUARDED} --steps 9000", *SHARED)
    condor.wait_for(condor.saved_step)
    condor.run("condor_rm", condor.job_id)
    condor.wait_until_gone()
    condor.wait_for_outcome("cancelled", "requeued")
    condor.wait_for(lambda: condor.daemon_once() is not None and not condor.registered)

    assert condor.summary["outcome"] == "cancelled"
    assert len(starts(condor)) == 1


def test_a_faulty_machine_is_left_with_the_sandbox_kept(condor):
    condor.submit_job(f"{traced(condor)}\n{GUARDED} --fault ecc@13", *SANDBOX)
    condor.wait_until_gone()

    assert condor.causes == ["gpu-hardware", "none"]
    assert condor.summary["attempts"][1]["first_step"] == 11
    assert {starts(condor)[0][1], starts(condor)[-1][1]} == {"e1.lab", "e2.lab"}


def test_a_job_that_ran_out_of_memory_gets_more(condor):
    condor.submit_job(f"{traced(condor)}\n{GUARDED} --fault host-oom@13", *SHARED)
    condor.wait_until_gone()

    assert condor.causes == ["host-oom", "none"]
    assert [memory for _, _, memory in starts(condor)] == ["256", "512"]


def test_the_daemon_releases_a_job_that_was_held_for_its_memory(condor):
    condor.write("hog.py", HOG)
    condor.submit_job(f"{traced(condor)}\nexec guarded-run -- python hog.py", *SHARED)
    condor.wait_for(lambda: condor.ad("JobStatus") == "5")
    condor.wait_for(lambda: "continues in job" in condor.daemon_once())
    condor.wait_until_gone()

    assert condor.causes == ["host-oom", "none"]
    assert condor.summary["attempts"][0]["corrections"][0]["diff"][1] == "+ request_memory = 512"


def test_a_hold_by_the_user_stands(condor):
    condor.submit_job(f"{GUARDED} --steps 9000", *SHARED)
    condor.wait_for(condor.saved_step)
    condor.run("condor_hold", condor.job_id)
    condor.wait_for_outcome("requeued")
    assert condor.daemon_once() == ""
    assert (condor.ad("JobStatus"), condor.ad("GuardedRunRelease")) == ("5", "undefined")


def test_an_error_is_not_retried_and_the_records_come_back(condor):
    condor.submit_job(f"{traced(condor)}\n{GUARDED} --fault exception@0", *SANDBOX)
    condor.wait_until_gone()
    assert (condor.summary["outcome"], condor.causes, len(starts(condor))) == ("failed", ["user-error"], 1)


def test_submit_keeps_the_users_own_policy_and_avoids_bad_nodes(condor):
    condor.run(GUARD, "nodes", "--cluster", "htcondor", "--add", "e1")
    own = ("max_retries = 1", "requirements = Cpus > 0", "periodic_release = HoldReasonCode == 13")
    condor.submit_job(f"{traced(condor)}\nexec guarded-run -- false", *SHARED, *own, count=2)
    condor.wait_for(lambda: condor.daemon_once() is not None and not condor.registered)

    assert [machine for _, machine, _ in starts(condor)] == ["e2.lab"] * 4
    ad = condor.run("condor_history", condor.job_id, "-limit", 1, "-af:r", "Requirements", "PeriodicRelease")
    assert "Cpus > 0" in ad and "HoldReasonCode == 13" in ad
