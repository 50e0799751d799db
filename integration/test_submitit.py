"""GuardedCommand and GuardedFunction through submitit, on the real Slurm lab and its local executor."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest
import submitit
from submitit.core.utils import FailedJobError

from guarded_run import GuardedCommand, GuardedFunction
from integration.slurm_support import private_slurm, slurm, undisturbed_weights, wait_until  # noqa: F401
from tests.support import TRAIN

# ruff: noqa: F811 - fixtures are imported by name

QUICK = [sys.executable, TRAIN, "--no-torch", "--out=out"]
LONG = [*QUICK, "--steps=100000", "--step-time=0.2"]

cloudpickle.register_pickle_by_value(sys.modules[__name__])  # as a user's script is


@pytest.fixture
def executor(monkeypatch, tmp_path):
    def make(lab=None, **parameters):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
        for name, value in (lab.env if lab else {}).items():
            monkeypatch.setenv(name, value)
        made = submitit.AutoExecutor(tmp_path / "logs", cluster="slurm" if lab else "local")
        made.update_parameters(**{"timeout_min": 10} | parameters)
        return made

    return make


def finished(job):
    """The lab has no sacct, without which submitit would wait for ever on a job that left no result."""
    wait_until(job.done, 220, lambda: f"{job.stdout()}"[-500:] + f"{job.stderr()}"[-5000:])
    return job


def printed(job, text, count=1):
    wait_until(lambda: (job.stdout() or "").count(text) >= count, explain=job.stderr)


def causes(summary):
    return [attempt.cause for attempt in summary.attempts]


def test_a_job_longer_than_its_limit_returns_its_summary(slurm, executor, tmp_path):
    """Slurm's USR2 comes while torchrun runs, and reaches it too."""
    torchrun = ["torchrun", "--standalone", "--nproc-per-node=2", TRAIN, "--out=out"]
    command = GuardedCommand(torchrun, resumable=True, cleanup_margin="15s", cleanup="echo >> cleanups")
    job = executor(slurm, timeout_min=1).submit(command, "--steps", 122, "--step-time", 0.5)
    in_slurm = slurm.job(job.job_id)
    summary = finished(job).result()
    assert (summary.outcome, in_slurm.wait()) == ("succeeded", "COMPLETED")
    assert in_slurm.restarts >= 1
    assert causes(summary) == ["walltime"] * in_slurm.restarts + ["none"]
    assert (tmp_path / "cleanups").read_text().count("\n") >= len(summary.attempts)
    assert json.loads((tmp_path / "out/final.json").read_text()) == undisturbed_weights(tmp_path, 122)


def test_the_local_executor_continues_a_job_too(executor):
    command = GuardedCommand([*QUICK, "--steps=115", "--step-time=0.5"], resumable=True)
    summary = finished(executor(timeout_min=1).submit(command)).result()
    assert len(summary.attempts) > 1
    assert causes(summary) == ["walltime"] * (len(summary.attempts) - 1) + ["none"]
    assert summary.attempts[-1].resumed


@pytest.mark.parametrize("on_slurm", [True, False])
def test_a_failure_raises_with_its_cause(slurm, executor, on_slurm):
    job = executor(slurm if on_slurm else None).submit(GuardedCommand([*QUICK, "--fault=oom@3", "--repeat"]))
    with pytest.raises(FailedJobError, match=r"gpu-oom.*CUDA out of memory(?s:.*)summary\.md"):
        finished(job).result()


def test_one_task_of_a_map_is_requeued_alone(slurm, executor, tmp_path):
    command = GuardedCommand(QUICK, run_dir="runs")
    faults = ["--steps=30", "--fault=exception@12", "--fault=ecc@12"]
    jobs = executor(slurm).map_array(command, faults, [f"--out=out-{index}" for index in range(3)])
    in_slurm = [slurm.job(job.job_id) for job in jobs]
    summaries = [finished(job).result() for job in jobs]
    assert list(map(causes, summaries)) == [["none"], ["user-error", "none"], ["gpu-hardware", "none"]]
    assert [job.restarts for job in in_slurm] == [0, 0, 1]
    assert [summary.run_dir for summary in summaries] == [f"{tmp_path}/runs/{job.job_id}" for job in jobs]


def count(steps, *, fail_with=None):
    """Its last task fails once."""
    task = submitit.JobEnvironment()
    for step in range(1, steps + 1):
        print(f"step {step}/{steps} loss 1.0")
        time.sleep(0.1)
        is_due = step == 5 and os.environ["GUARDED_RUN_ATTEMPT"] == "1"
        if fail_with and is_due and task.global_rank == task.num_tasks - 1:
            raise RuntimeError(fail_with)
    return task.global_rank, int(os.environ["GUARDED_RUN_ATTEMPT"])


@pytest.mark.parametrize(
    ("on_slurm", "layout", "error", "requeues"),
    [
        (False, {"tasks_per_node": 2}, "a bad batch", 0),
        (True, {"tasks_per_node": 2}, "a bad batch", 0),
        (True, {"nodes": 2}, "CUDA error: uncorrectable ECC error encountered", 1),
    ],
)
def test_the_tasks_of_a_function_restart_together(slurm, executor, on_slurm, layout, error, requeues):
    job = executor(slurm if on_slurm else None, **layout).submit(GuardedFunction(count), 30, fail_with=error)
    in_slurm = slurm.job(job.job_id) if on_slurm else None
    assert finished(job).results() == [(0, 2), (1, 2)]
    assert in_slurm is None or (in_slurm.wait(), in_slurm.restarts) == ("COMPLETED", requeues)


def test_every_task_of_a_command_gets_the_one_summary(slurm, executor):
    job = executor(slurm, nodes=2).submit(GuardedCommand([*QUICK, "--fault=exception@12"]))
    first, second = finished(job).results()
    assert (causes(first), causes(second)) == (["user-error", "none"],) * 2
    assert first.attempts[0].rank == 1


class Counter(submitit.helpers.Checkpointable):
    """Keeps its state in itself, and counts until it has been requeued."""

    step = 0

    def __call__(self, name):
        started_at = self.step
        while not started_at:
            self.step += 1
            print(f"step {self.step}/100000")
            time.sleep(0.2)
        return name, started_at


@pytest.mark.parametrize("how", ["preemption", "USR2", "local USR2"])
def test_a_checkpointable_keeps_its_state_over_a_preemption(slurm, private_slurm, executor, how):
    lab = {"preemption": private_slurm, "USR2": lambda: slurm, "local USR2": lambda: None}[how]()
    job = executor(lab).submit(GuardedFunction(Counter()), "a")
    in_slurm = lab and lab.job(job.job_id)
    printed(job, "step 3/")
    if how == "preemption":
        lab.submit("true", "--partition=urgent", "--nodes=4", "--cpus-per-task=8")
    elif lab:
        lab.run("scancel", "--signal=USR2", job.job_id)
    else:
        (task,) = psutil.Process(int(job.job_id)).children()
        task.send_signal(signal.SIGUSR2)
    name, started_at = finished(job).result()
    assert name == "a" and started_at >= 3
    assert not in_slurm or (in_slurm.wait(), in_slurm.restarts) == ("COMPLETED", 1)


@pytest.mark.parametrize("moment", ["training", "restart", "requeue"])
def test_a_cancel_wins_and_ends_the_wait(slurm, executor, moment):
    stale = "echo step 1/9; echo step 2/9; echo 'OSError: [Errno 116] Stale file handle'; exit 1"
    command = {"training": LONG, "restart": ["sh", "-c", stale], "requeue": [*QUICK, "--fault=ecc@12"]}[
        moment
    ]
    slurm.before_scontrol("requeue", "scancel $SLURM_JOB_ID")
    job = executor(slurm).submit(GuardedCommand(command, resumable=True))
    in_slurm = slurm.job(job.job_id)
    if moment != "requeue":
        awaited = "Saved checkpoint" if moment == "training" else "restarting in 10s"
        wait_until(lambda: awaited in f"{job.stdout()}{job.stderr()}", explain=job.stderr)
        job.cancel()
    assert (in_slurm.wait(), in_slurm.restarts) == ("CANCELLED", 0)
    with pytest.raises(FailedJobError, match="GuardedJobError: cancelled"):
        finished(job).result()


def test_a_local_cancel_ends_the_job(executor, tmp_path):
    job = executor().submit(GuardedCommand(["sh", "-c", "echo $$ > pid; echo ready; exec sleep 600"]))
    printed(job, "ready")
    job.cancel()
    wait_until(lambda: not Path("/proc", (tmp_path / "pid").read_text().strip()).exists())
    (summary,) = tmp_path.glob("guarded-runs/*/summary.json")
    assert json.loads(summary.read_text())["outcome"] == "cancelled"
