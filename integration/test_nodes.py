"""Jobs on several nodes of the real Slurm, in both spellings."""

import json
import socket
import sys
import time
from contextlib import suppress

import psutil
import pytest

from integration.slurm_support import private_slurm, slurm, wait_until  # noqa: F401
from tests.support import MARK, TRAIN

# ruff: noqa: F811

ONE_GUARD, GUARD_PER_TASK = "guarded-run {options} -- srun {srun}", "srun {srun} guarded-run {options} --"
both_spellings = pytest.mark.parametrize("spelling", [ONE_GUARD, GUARD_PER_TASK], ids=["outside", "inside"])

# The shape of a real eight-node launch, cut to two nodes.
INCIDENT = r"""
export MASTER_ADDR=$(scontrol show hostnames $SLURM_JOB_NODELIST | head -n 1)
export MASTER_PORT={port} OMP_NUM_THREADS=1
LAUNCHER="python -u -m torch.distributed.run --nproc_per_node 2 --nnodes $SLURM_JOB_NUM_NODES \
    --rdzv_endpoint $MASTER_ADDR:$MASTER_PORT --rdzv_backend static --max_restarts 0 --tee 3"
export CMD="$LAUNCHER --node_rank \$SLURM_PROCID {program}"
SRUN_ARGS="--threads-per-core=1 --wait=60 --kill-on-bad-exit=1 --jobid $SLURM_JOB_ID"
{guard} bash -c "$CMD" 2>&1 | tee -a train.log
exit ${{PIPESTATUS[0]}}
"""

# A rank that needs no torch. Rank 0 counts steps; `on_step` is more code for each of them.
RANK = """
import atexit, os, pathlib, signal, subprocess, sys, time
atexit.register(time.sleep, 0.5)  # srun -K can drop the last lines of a task that exits at once
rank = int(os.environ.get("OMPI_COMM_WORLD_RANK") or os.environ["SLURM_PROCID"])
attempt = int(os.environ["GUARDED_RUN_ATTEMPT"])
def mark(name, text=""):
    with open(f"{{name}}-{{rank}}", "a") as file:
        file.write(f"{{text}}\\n")
{setup}
mark("started", attempt)
while len([p for p in pathlib.Path().glob("started-*") if str(attempt) in p.read_text()]) < {ranks}:
    time.sleep(0.05)
steps = {steps}
for step in range(1, steps + 1):
    if rank == 0:
        print(f"step {{step}}/{{steps}} loss 0.5")
    {on_step}
    time.sleep(0.1)
mark("finished", attempt)
"""
UNTIL_RESTARTED = "3000 if attempt == 1 else 5"


@pytest.fixture
def lab(slurm, work):
    slurm.env[MARK] = str(work.path)
    return slurm


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def submit_ranks(lab, spelling, *, options="", srun="-K", per_node=1, declared=True, after="", **program):
    ranks = 2 * per_node
    (lab.work / "rank.py").write_text(
        RANK.format(**{"setup": "", "on_step": "", "steps": 20, "ranks": ranks} | program)
    )
    launch = f"{spelling.format(options=options, srun=srun)} python rank.py"
    script = f"export WORLD_SIZE={ranks}\n" * declared + f"{launch}\necho exit code $?\n{after}"
    return lab.submit(script, "--nodes=2", f"--ntasks-per-node={per_node}", "--open-mode=append")


def second_node(job):
    return job.lab.run("scontrol", "show", "hostnames", job.show()["NodeList"]).stdout.split()[1]


def marks(lab, name):
    return {int(path.name.partition("-")[2]): path.read_text().split() for path in lab.work.glob(f"{name}-*")}


def failures(job):
    return [(a["cause"], a["rank"], a["host"]) for a in job.summary()["attempts"][:-1]]


def agent_steps(job):
    return job.lab.run("squeue", "-s", "-h", "-j", job.id, "-o", "%j").stdout.split().count("guarded-run")


def commands(work):
    found = []
    for process in work.processes():
        with suppress(psutil.Error):
            found.append(process.cmdline())
    return found


def assert_nothing_is_left(work):
    wait_until(lambda: not work.processes(), 20, lambda: commands(work))


@both_spellings
def test_the_incidents_launch_recovers_from_a_crash_and_a_hang_on_the_second_node(lab, work, spelling):
    program = f"{TRAIN} --out out --steps 40 --fault exception@12 --fault mismatch@27"
    guard = spelling.format(options="", srun="$SRUN_ARGS")
    script = INCIDENT.format(port=free_port(), program=program, guard=guard)
    job = lab.submit(script, "--nodes=2", "--ntasks-per-node=1", "--cpus-per-task=2")

    assert job.wait(235) == "COMPLETED", job.log()
    host = second_node(job)
    assert failures(job) == [("user-error", 3, host), ("stall", 3, host)], job.log()
    assert job.summary()["outcome"] == "succeeded"
    assert job.restarts == 0
    assert json.loads((lab.work / "out" / "final.json").read_text())["step"] == 40
    assert job.log().count("Resuming from checkpoint") == 2
    assert list(lab.work.rglob("summary.json")) == [job.run_dir / "summary.json"]
    assert_nothing_is_left(work)


@both_spellings
def test_a_killed_rank_is_named_and_its_orphan_swept_before_the_restart(lab, work, spelling):
    on_step = """
    if (rank, attempt, step) == (3, 1, 10):
        mark("orphan", subprocess.Popen(["sleep", "600"], start_new_session=True, stdout=-3, stderr=-3).pid)
        os.kill(os.getpid(), signal.SIGKILL)
    if (rank, attempt, step) == (3, 2, 1):
        stat = pathlib.Path("/proc", pathlib.Path("orphan-3").read_text().strip(), "cmdline")
        mark("survived", stat.exists() and bool(stat.read_text()))
    time.sleep(0.2 * (attempt == 1))"""
    job = submit_ranks(lab, spelling, per_node=2, on_step=on_step)

    job.wait()
    assert "exit code 0" in job.log(), job.log()
    assert [failure[1:] for failure in failures(job)] == [(3, second_node(job))]
    assert marks(lab, "survived") == {3: ["False"]}
    assert marks(lab, "finished") == {rank: ["2"] for rank in range(4)}
    assert_nothing_is_left(work)


@both_spellings
def test_each_rank_gets_one_checkpoint_signal_and_time_to_save(lab, work, spelling):
    setup = """
def save(*_):
    if rank:
        with open(f"shard{rank}.pt", "wb", buffering=0) as shard:
            for _ in range(30):
                shard.write(bytes(100_000))
                time.sleep(0.1)
    else:
        print("Saved checkpoint at step 1 to shard0.pt")
    mark("saved", "whole")
signal.signal(signal.SIGUSR1, save)"""
    options = "--resumable --checkpoint-signal USR1"
    job = submit_ranks(lab, spelling, options=options, per_node=2, setup=setup, steps=UNTIL_RESTARTED)
    job.wait_for_log("step 5/")

    (job.run_dir / "requeue.request").touch()

    assert job.wait() == "COMPLETED"
    assert marks(lab, "saved") == {rank: ["whole"] for rank in range(4)}
    assert job.restarts == 1
    assert marks(lab, "finished") == {rank: ["2"] for rank in range(4)}
    assert job.summary()["outcome"] == "succeeded"
    assert_nothing_is_left(work)


@both_spellings
def test_a_recurring_error_ends_every_task_with_its_exit_code(lab, work, spelling):
    on_step = "if (rank, step) == (1, 5): raise ValueError('bad batch')"
    job = submit_ranks(
        lab, spelling, options="--cleanup 'sleep 2; touch cleaned'", on_step=on_step, steps=600
    )

    job.wait()
    assert "exit code 0" not in job.log()
    assert job.summary()["outcome"] == "failed"
    assert job.summary()["exit_code"] in (1, 143)  # srun gives the highest of its tasks' codes
    assert [attempt["cause"] for attempt in job.summary()["attempts"]] == ["user-error"] * 2
    assert job.log().count("the summary is in") == 1
    assert (lab.work / "cleaned").exists()
    assert_nothing_is_left(work)


@both_spellings
def test_a_cancel_ends_all_nodes_for_good(lab, work, spelling):
    job = submit_ranks(lab, spelling, steps=3000)
    job.wait_for_log("step 5/")

    job.cancel()

    assert job.wait() == "CANCELLED"
    assert job.summary()["outcome"] == "cancelled"
    assert marks(lab, "started") == {0: ["1"], 1: ["1"]}
    assert_nothing_is_left(work)


def test_one_step_of_agents_serves_each_look_and_goes_with_a_killed_guard(lab, work):
    job = submit_ranks(lab, ONE_GUARD, steps=3000, after="sleep 600")
    job.wait_for_log("step 5/")

    for _ in range(2):
        (job.run_dir / "stacks.json").unlink(missing_ok=True)
        (job.run_dir / "stacks.request").touch()
        job.wait_for((job.run_dir / "stacks.json").exists)
        groups = json.loads((job.run_dir / "stacks.json").read_text())
        assert sorted(rank for group in groups for rank in group["ranks"]) == [0, 1]
        assert agent_steps(job) == 1

    guard = next(process for process in work.processes() if process.pid == job.summary()["guard"]["pid"])
    guard.kill()
    job.wait_for(lambda: not any({"rank.py", "guarded_run.cluster.agent"} & {*c} for c in commands(work)))
    job.wait_for(lambda: agent_steps(job) == 0)


def test_the_nodes_of_mpirun_are_swept(lab, work):
    on_step = (
        "if (attempt, step) == (1, 5): os.kill(os.getpid(), signal.SIGSTOP) if rank else time.sleep(600)"
    )
    mpirun = "guarded-run -- mpirun --allow-run-as-root --bind-to none --map-by ppr:1:node"
    job = submit_ranks(lab, mpirun, on_step=on_step, steps=UNTIL_RESTARTED)

    job.wait()
    assert "exit code 0" in job.log(), job.log()
    assert failures(job) == [("stall", 1, second_node(job))]
    assert_nothing_is_left(work)


def test_plain_tasks_are_found_to_be_one_job_by_their_connections(lab, work):
    launch = f"{GUARD_PER_TASK.format(options='', srun='')} {sys.executable} {TRAIN}"
    job = lab.submit(f"{launch} --out out --step-time 0.2 --fault segfault@22", "--nodes=2")

    assert job.wait() == "COMPLETED", job.log()
    assert failures(job) == [("native-crash", 1, second_node(job))]
    assert_nothing_is_left(work)


@pytest.mark.parametrize("failing", [0, 2])
def test_independent_tasks_outlive_each_others_failure(lab, work, failing):
    on_step = (
        f"if (rank, step) == ({failing}, 5): sys.exit('CUDA error: uncorrectable ECC error encountered')"
    )
    job = submit_ranks(lab, GUARD_PER_TASK, srun="", per_node=2, declared=False, on_step=on_step, steps=40)

    job.wait()
    assert "exit code 1" in job.log()
    assert marks(lab, "started") == {rank: ["1"] for rank in range(4)}
    assert marks(lab, "finished") == {rank: ["1"] for rank in range(4) if rank != failing}
    assert job.restarts == 0
    assert_nothing_is_left(work)


@both_spellings
def test_a_gpu_fault_on_the_second_node_requeues_without_it(lab, work, spelling):
    on_step = (
        "if (rank, attempt, step) == (1, 1, 5): raise RuntimeError('CUDA error: uncorrectable ECC error')"
    )
    # srun can drop the last lines of a task that exits at once.
    setup = "mark('host', os.uname().nodename); import atexit; atexit.register(time.sleep, 0.5)"
    job = submit_ranks(lab, spelling, setup=setup, on_step=on_step, steps=UNTIL_RESTARTED)

    assert job.wait() == "COMPLETED"
    hosts = marks(lab, "host")
    assert failures(job) == [("gpu-hardware", 1, hosts[1][0])], job.log()
    assert hosts[1][0] not in (hosts[0][1], hosts[1][1])
    assert_nothing_is_left(work)


def test_single_node_launchers_restart_each_by_itself(lab, work):
    torchrun = lab.work / "torchrun"  # only its name and options matter here
    torchrun.write_text(
        '#!/bin/sh\necho $GUARDED_RUN_ATTEMPT >> started-$SLURM_PROCID; echo "step 1/9"; echo "step 2/9"\n'
        '[ $SLURM_PROCID$GUARDED_RUN_ATTEMPT = 11 ] && exit 1; sleep 5; echo "step 9/9"'
    )
    torchrun.chmod(0o755)
    job = lab.submit("srun -K guarded-run -- ./torchrun --standalone train.py", "--nodes=2")

    assert job.wait() == "COMPLETED", job.log()
    assert marks(lab, "started") == {0: ["1"], 1: ["1", "2"]}
    assert len(list(lab.work.glob("guarded-runs/*-task[01]/summary.json"))) == 2


@pytest.mark.long
@both_spellings
def test_a_killed_second_node_is_survived(private_slurm, spelling):
    lab = private_slurm()
    job = submit_ranks(lab, spelling, options="--resumable", steps=UNTIL_RESTARTED)
    job.wait_for_log("step 5/")

    lab.kill_node(host := second_node(job))

    assert job.wait() == "COMPLETED"
    assert failures(job) == [("node-failure", None, host)], job.log()


@pytest.mark.long
@both_spellings
def test_a_long_suspension_ends_nothing(lab, work, spelling):
    job = submit_ranks(lab, spelling, steps=100)
    job.wait_for_log("step 5/")
    (job.run_dir / "stacks.request").touch()
    job.wait_for((job.run_dir / "stacks.json").exists)

    lab.run("scontrol", "suspend", job.id)
    time.sleep(80)
    lab.run("scontrol", "resume", job.id)

    job.wait()
    assert marks(lab, "finished") == {0: ["1"], 1: ["1"]}
    assert job.summary()["outcome"] == "succeeded"
    assert "no progress" not in job.log()


@pytest.mark.long
@both_spellings
def test_a_rank_blocked_on_a_lock_is_found_with_a_dynamic_rendezvous(lab, work, spelling):
    torchrun = f"torchrun --nnodes 2 --rdzv-backend c10d --rdzv-endpoint localhost:{free_port()}"
    launch = f"{spelling.format(options='--idle-limit 10s', srun='')} {torchrun} {TRAIN}"
    job = lab.submit(f"{launch} --out out --fault lock@12", "--nodes=2")

    assert job.wait() == "COMPLETED", job.log()
    assert [failure[:2] for failure in failures(job)] == [("stall", 1)]
    assert_nothing_is_left(work)


@pytest.mark.long
@both_spellings
def test_24_tasks_on_three_nodes_restart_as_one(lab, work, spelling):
    on_step = "if (rank, attempt, step) == (21, 1, 5): os.kill(os.getpid(), signal.SIGSEGV)"
    program = RANK.format(setup="", on_step=on_step, steps=UNTIL_RESTARTED, ranks=24)
    (lab.work / "rank.py").write_text(program)
    launch = spelling.format(options="", srun="-K")
    job = lab.submit(f"WORLD_SIZE=24 {launch} python rank.py", "--nodes=3", "--ntasks-per-node=8")

    assert job.wait() == "COMPLETED", job.log()
    assert [failure[:2] for failure in failures(job)] == [("native-crash", 21)]
    assert marks(lab, "finished") == {rank: ["2"] for rank in range(24)}
    assert_nothing_is_left(work)
