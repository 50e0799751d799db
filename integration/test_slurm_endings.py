"""Preemptions, failed nodes and cancels, on the real Slurm lab."""

import signal
import sys
import time
from pathlib import Path

import pytest

from integration.slurm_jobs import CGROUPS, LONG, QUICK, UNTIL_ENOUGH, causes, let_it_finish
from integration.slurm_support import private_slurm, slurm, wait_until  # noqa: F401
from tests.support import ROOT

# ruff: noqa: F811 - fixtures are imported by name


@pytest.mark.parametrize(
    ("partition", "spelling"),
    [
        ("main", "guarded-run {} -- {}"),
        ("main", f"env PATH={Path(sys.executable).parent} guarded-run {{}} -- /bin/{{}}"),  # no scontrol
        ("grace", "guarded-run {} -- {}"),
        ("grace", "guarded-run {} -- srun {}"),
        ("grace", "srun guarded-run {} -- {}"),
    ],
    ids=["at-once", "no-scontrol", "grace", "grace-before-srun", "grace-after-srun"],
)
def test_a_preempted_job_resumes(private_slurm, partition, spelling):
    lab = private_slurm()
    script = spelling.format("--resumable --checkpoint-signal USR1", UNTIL_ENOUGH)
    job = lab.submit(f"echo start\n{script}", f"--partition={partition}", "--nodelist=n1")
    job.wait_for_log("Saved checkpoint")
    let_it_finish(job)
    lab.submit("true", "--partition=urgent", "--nodelist=n1", "--cpus-per-task=8")
    assert (job.wait(), job.restarts, causes(job)) == ("COMPLETED", 1, ["preempted", "none"])
    log = job.log()
    assert log.count("start\n") == 2 and "step 1/" in log and "Resuming from checkpoint" in log
    assert ("DUE TO PREEMPTION" in log or "JOB REQUEUE" not in log) == (partition == "main")


@pytest.mark.parametrize("victim", ["head", "other"])
def test_a_killed_node_is_survived(private_slurm, victim):
    lab = private_slurm()
    job = lab.submit(f"guarded-run --resumable -- {UNTIL_ENOUGH}", "--nodes=2")
    job.wait_for_log("Saved checkpoint")
    let_it_finish(job)
    lost = "n1" if (job.show()["BatchHost"] == "n1") == (victim == "head") else "n2"
    first_guard = job.summary()["guard"]["pid"]
    lab.kill_node(lost)
    job.wait_for(lambda: job.restarts)
    assert (job.wait(), job.restarts, job.summary()["outcome"]) == ("COMPLETED", 1, "succeeded")
    assert causes(job) == ["node-failure", "none"]
    assert lab.run("guarded-run", "nodes", "--exclude").stdout == f"{lost}\n"
    # On a node whose slurmd is dead, nothing else would stop the first run from writing checkpoints.
    job.wait_for(lambda: not Path(f"/proc/{first_guard}/fd/1").exists())
    assert "step 1/" in job.log()


@pytest.mark.parametrize("before", ["", "trap 'echo bye' EXIT"], ids=["plain", "exit-trap"])
def test_with_cgroups_the_guard_outlives_its_job_script(private_slurm, before):
    """Slurm kills all that is left once the script has died, which takes its shell a millisecond."""
    lab = private_slurm(CGROUPS)
    lab.before_scontrol("update", "sleep 1")
    guard = "guarded-run --cleanup 'sleep 1; echo $GUARDED_RUN_OUTCOME >> cleanups'"
    job = lab.submit(f"{before}\necho start\n{guard} -- {LONG} --fault ecc@7\necho the next line")
    job.wait_for_log("Resuming from checkpoint")
    assert job.show()["ExcNodeList"] == job.summary()["attempts"][0]["host"]
    lab.run("scontrol", "suspend", job.id)
    job.wait_for(lambda: job.state == "SUSPENDED")
    lab.run("scontrol", "resume", job.id)
    job.wait_for_log("step 30/")
    lab.run("scontrol", "requeue", job.id)
    job.wait_for_log("Resuming from checkpoint", count=2)
    job.cancel()
    stays_cancelled(job, restarts=2)
    assert causes(job) == ["gpu-hardware", "preempted", "cancelled"]
    assert (lab.work / "cleanups").read_text().split() == ["requeued", "requeued", "cancelled"]
    assert job.log().count("start\n") == 3 and "the next line" not in job.log()
    assert ("bye" in job.log()) == bool(before)


def test_with_cgroups_a_requeue_has_its_changes_even_if_the_guard_is_killed(private_slurm):
    lab = private_slurm(CGROUPS)
    lab.before_scontrol("update", "sleep 1")
    # The guard cannot find its script, and so is no better off than where it may not trace it.
    job = lab.submit(f"env -u SLURM_TASK_PID guarded-run -- {QUICK} --fault ecc@7\necho the next line")
    assert (job.wait(), job.restarts, causes(job)) == ("COMPLETED", 1, ["gpu-hardware", "none"])
    assert job.show()["ExcNodeList"] == job.summary()["attempts"][0]["host"]


@pytest.mark.long
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=["stopped", "crashed"])
def test_a_requeue_outlasts_a_restart_of_the_controller(private_slurm, number):
    lab = private_slurm()
    job = lab.submit(f"guarded-run -- {UNTIL_ENOUGH}")
    job.wait_for_log("Saved checkpoint")
    let_it_finish(job)
    time.sleep(10)  # for the controller to save the submission
    lab.kill_node("ctl", number)
    (job.run_dir / "requeue.request").touch()
    wait_until(lambda: job.summary()["outcome"] == "requeued")
    time.sleep(30)
    lab.up()
    assert (job.wait(90), causes(job)) == ("COMPLETED", ["preempted", "none"])


def stays_cancelled(job, restarts=0):
    assert (job.wait(), job.restarts) == ("CANCELLED", restarts)
    assert job.lab.run("squeue", "--noheader", "--jobs", job.id).stdout == ""


@pytest.mark.parametrize(
    "spelling", ["guarded-run {} -- {}", "guarded-run {} -- srun {}", "srun guarded-run {} -- {}"]
)
def test_a_cancel_during_training_wins(slurm, spelling):
    job = slurm.submit(spelling.format("--resumable", LONG))
    job.wait_for_log("Saved checkpoint")
    job.cancel()
    stays_cancelled(job)
    assert (job.summary()["outcome"], causes(job)) == ("cancelled", ["cancelled"])


def test_a_cancel_during_a_restart_wins(slurm):
    failure = "echo step 1/9; echo step 2/9; echo OSError: [Errno 116] Stale file handle; exit 1"
    job = slurm.submit(f"guarded-run -- sh -c '{failure}'")
    job.wait_for_log("restarting in 10s")
    job.cancel()
    stays_cancelled(job)
    assert (job.summary()["outcome"], causes(job)) == ("cancelled", ["storage-io"] * 2)


@pytest.mark.parametrize(("moment", "restarts"), [("requeue", 0), ("update", 1)])
def test_a_cancel_during_a_requeue_wins(slurm, moment, restarts):
    slurm.before_scontrol(moment, "scancel $SLURM_JOB_ID")
    job = slurm.submit(f"guarded-run -- {QUICK} --fault ecc@12")
    stays_cancelled(job, restarts)
    assert (job.summary()["outcome"], causes(job)) == ("cancelled", ["gpu-hardware"])


def test_a_cancel_wins_over_a_frameworks_plain_requeue(slurm):
    revives = "trap 'sleep 1; scontrol requeue $SLURM_JOB_ID; exit' TERM; echo ready; sleep 600 & wait"
    (slurm.work / "revives.sh").write_text(revives.replace("trap '", 'trap \'trap "" TERM; '))
    job = slurm.submit("guarded-run -- bash revives.sh")
    job.wait_for_log("ready")
    job.cancel()
    # On a busy machine the script can be ended before its requeue goes through.
    job.wait_for(lambda: job.restarts or job.state == "CANCELLED")
    stays_cancelled(job, restarts=job.restarts)


def test_lightnings_own_requeue_is_not_repeated(slurm):
    train = f"python {ROOT}/integration/jobs/lightning_job.py --epochs 6"
    pace = '--step-seconds $([ -n "$SLURM_RESTART_COUNT" ] && echo 0 || echo 1)'
    job = slurm.submit(
        f"srun guarded-run --resumable --checkpoint-signal USR1 -- {train} {pace}", "--ntasks=1"
    )
    job.wait_for(lambda: any(slurm.work.glob("out/**/*.ckpt")))
    (job.run_dir / "requeue.request").touch()
    assert (job.wait(), job.restarts, causes(job)) == ("COMPLETED", 1, ["preempted", "none"])
    assert "Handling auto-requeue signal" in job.log() and "hpc_ckpt_1.ckpt" in job.log()
