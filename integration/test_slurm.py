"""Time limits, requeues and kinds of jobs, on the real Slurm lab."""

import json
import re
import sys
from pathlib import Path

import pytest

from integration.slurm_jobs import LAB_SIZE, LONG, QUICK, UNTIL_ENOUGH, causes, let_it_finish
from integration.slurm_support import private_slurm, slurm, undisturbed_weights  # noqa: F401
from tests.support import ROOT, TRAIN

# ruff: noqa: F811 - fixtures are imported by name


def test_a_job_longer_than_its_limit_finishes_over_requeues(slurm):
    train = f"torchrun --standalone --nproc-per-node 2 {TRAIN} --out out --steps 122 --step-time 0.5"
    cleanup = 'echo $(date +%s) $(cat "$GUARDED_RUN_DIR/summary.json" | tr -d "\\n") >> cleanups'
    job = slurm.submit(
        f"echo start $SLURM_RESTART_COUNT\n"
        f"guarded-run --resumable --checkpoint-signal USR1 --cleanup-margin 15s --cleanup '{cleanup}' "
        f"-- {train} --save-every 0\n"
        "echo the next line",
        "--time=1",
    )
    assert job.wait(230) == "COMPLETED"
    assert job.restarts >= 1
    assert causes(job) == ["walltime"] * job.restarts + ["none"]
    assert json.loads((slurm.work / "out/final.json").read_text()) == undisturbed_weights(slurm.work, 122)

    cleanups = [line.split(" ", 1) for line in (slurm.work / "cleanups").read_text().splitlines()]
    summaries = [json.loads(summary) for _, summary in cleanups]
    outcomes = [summary["outcome"] for summary in summaries if summary["outcome"] != "running"]
    assert outcomes == ["requeued"] * job.restarts + ["succeeded"]
    in_time = {
        len(summary["attempts"])
        for (at, _), summary in zip(cleanups, summaries, strict=True)
        if int(at) < summary["deadline"]
    }
    assert in_time == set(range(1, job.restarts + 2))

    log = job.log()
    assert "DUE TO TIME LIMIT" not in log
    assert len(re.findall(r"(?m)^start", log)) == job.restarts + 1
    assert log.count("the next line") == 1
    assert {int(step) for step in re.findall(r"(?m)^step (\d+)/122", log)} == set(range(1, 123))


def test_a_job_that_will_finish_in_the_margin_is_left_to_finish(slurm):
    script = f"guarded-run --resumable --cleanup-margin 55s -- {QUICK} --steps 24 --step-time 0.5"
    job = slurm.submit(script, "--time=1")
    assert (job.wait(), job.restarts, causes(job)) == ("COMPLETED", 0, ["none"])


def test_a_raised_limit_is_followed(slurm):
    job = slurm.submit(f"guarded-run --resumable --cleanup-margin 45s -- {LONG}", "--time=1")
    job.wait_for_log("step 1/")
    slurm.run("scontrol", "update", f"JobId={job.id}", "TimeLimit=30")
    end = int(job.show()["EndTime"])
    job.wait_for(lambda: job.restarts or job.summary()["deadline"] == pytest.approx(end, abs=2))
    assert (job.restarts, job.state) == (0, "RUNNING")


def test_a_limit_that_is_cut_short_still_leads_to_a_requeue(slurm):
    job = slurm.submit(f"guarded-run --resumable -- {UNTIL_ENOUGH}", "--time=60")
    job.wait_for_log("Saved checkpoint")
    let_it_finish(job)
    slurm.run("scontrol", "update", f"JobId={job.id}", "EndTime=now+1")
    job.wait_for(lambda: job.restarts)
    assert (job.wait(), job.restarts, causes(job)) == ("COMPLETED", 1, ["walltime", "none"])


def test_an_ecc_error_requeues_without_its_node_and_is_remembered(slurm):
    job = slurm.submit(f"hostname\nguarded-run -- {QUICK} --fault ecc@12", "--exclude=n4")
    assert (job.wait(), job.restarts, causes(job)) == ("COMPLETED", 1, ["gpu-hardware", "none"])
    first, second = re.findall(r"(?m)^n\d$", job.log())
    assert first != second
    assert slurm.run("scontrol", "show", "hostnames", job.show()["ExcNodeList"]).stdout.split() in (
        [first, "n4"],
        ["n4", first],
    )
    assert job.summary()["attempts"][0]["host"] == first
    assert slurm.run("guarded-run", "nodes", "--exclude").stdout == f"{first}\n"
    assert "ECC" in slurm.run("guarded-run", "nodes").stdout


def test_a_faulty_node_that_the_job_needs_stops_it(slurm):
    job = slurm.submit(f"guarded-run -- {QUICK} --fault ecc@12", "--nodelist=n2")
    assert (job.wait(), job.restarts) == ("FAILED", 0)
    assert "cannot run without n2" in job.summary()["attempts"][-1]["reason"]


def test_remembered_nodes_are_excluded_only_as_far_as_the_job_can_run(slurm):
    slurm.run("guarded-run", "nodes", "--add", "n[1-4]", "retired")
    job = slurm.submit(f"guarded-run -- {UNTIL_ENOUGH}", "--nodes=3")
    job.wait_for_log("Saved checkpoint")
    let_it_finish(job)
    (job.run_dir / "requeue.request").touch()
    assert (job.wait(), job.restarts, job.show()["ExcNodeList"]) == ("COMPLETED", 1, "n1")


@pytest.mark.parametrize(
    ("option", "field", "raised"),
    [("--mem=200", "MinMemoryNode", "400M"), ("--mem-per-cpu=150", "MinMemoryCPU", "300M")],
)
def test_a_host_oom_requeues_with_more_memory(slurm, option, field, raised):
    job = slurm.submit(f"guarded-run -- srun {QUICK} --fault host-oom@12", option)
    assert (job.wait(), job.restarts, causes(job)) == ("COMPLETED", 1, ["host-oom", "none"])
    assert job.show()[field] == raised
    assert field in str(job.summary()["attempts"][0]["corrections"])


def test_memory_stops_at_what_a_node_has_and_budgets_carry_over(private_slurm):
    lab = private_slurm()
    job = lab.submit(f"guarded-run -- {QUICK} --fault host-oom@12 --repeat", "--mem=9G")
    assert (job.wait(), job.restarts, job.show()["MinMemoryNode"]) == ("FAILED", 1, "16000M")
    assert "most memory" in job.summary()["attempts"][-1]["reason"]

    job = lab.submit(f"guarded-run --max-requeues 1 -- {QUICK} --fault ecc@12 --repeat")
    assert (job.wait(), job.restarts, causes(job)) == ("FAILED", 1, ["gpu-hardware"] * 2)


@pytest.mark.parametrize("failing", [0, 2])  # the last task has the id of the whole array
def test_one_array_tasks_requeue_leaves_the_others_alone(slurm, failing):
    script = f"""
        if [ $SLURM_ARRAY_TASK_ID = {failing} ]; then
            until [ -e started-1 ]; do sleep 0.2; done
            guarded-run -- {QUICK} --fault ecc@12 && touch done
        else
            touch started-$SLURM_ARRAY_TASK_ID
            guarded-run -- sh -c 'until [ -e done ]; do sleep 0.5; done'
        fi"""
    array = slurm.submit(script, "--array=0-2", "--output=%a.out")
    tasks = [slurm.job(f"{array.id}_{index}") for index in range(3)]
    tasks[0].wait_for(lambda: (slurm.work / "done").exists())
    assert [task.wait() for task in tasks] == ["COMPLETED"] * 3
    assert [task.restarts for task in tasks] == [int(index == failing) for index in range(3)]
    assert ["ExcNodeList" in task.show() for task in tasks] == [index == failing for index in range(3)]
    assert [task.summary()["outcome"] for task in tasks] == ["succeeded"] * 3


def test_no_requeue_is_obeyed(slurm):
    job = slurm.submit(f"guarded-run -- {QUICK} --fault ecc@12", "--no-requeue")
    assert (job.wait(), job.restarts, job.show()["Requeue"]) == ("FAILED", 0, "0")
    assert "requeueing is off" in job.summary()["attempts"][-1]["reason"]


def test_in_salloc_it_restarts_but_keeps_the_allocation(slurm):
    script = (
        f"guarded-run -- srun {QUICK} --fault exception@7 --fault ecc@18; echo exit $?; srun echo still mine"
    )
    done = slurm.run("salloc", "--nodes=1", "bash", "-c", script)
    assert done.stdout.endswith("exit 1\nstill mine\n")
    (summary,) = (json.loads(path.read_text()) for path in slurm.work.glob("guarded-runs/*/summary.json"))
    assert [attempt["cause"] for attempt in summary["attempts"]] == ["user-error", "gpu-hardware"]
    assert "interactive" in summary["attempts"][-1]["reason"]


def test_each_guarded_command_of_a_script_keeps_its_own_history(slurm):
    script = f"""
        guarded-run -- echo prepared
        guarded-run -- {QUICK} --fault ecc@12 > train.log
        guarded-run -- echo scored"""
    job = slurm.submit(script)
    assert (job.wait(), job.restarts) == ("COMPLETED", 1)
    assert re.findall(r"(?m)^(?:prepared|scored)$", job.log()) == ["prepared", "prepared", "scored"]
    summaries = [json.loads(path.read_text()) for path in slurm.work.glob("guarded-runs/*/summary.json")]
    (training,) = (summary for summary in summaries if summary["attempts"][0]["command"][0] == "python")
    assert [attempt["cause"] for attempt in training["attempts"]] == ["gpu-hardware", "none"]
    assert {summary["outcome"] for summary in summaries} == {"succeeded"}
    steps = re.findall(r"(?m)^step (\d+)", (slurm.work / "train.log").read_text())
    assert list(map(int, steps)) == [*range(1, 12), *range(11, 31)]


def test_without_scontrol_the_job_script_requeues_on_75(slurm):
    script = (ROOT / "config/slurm-container.sbatch").read_text()
    launch = re.search(r"(?m)^apptainer .*$", script)[0]
    bare = f"PATH={Path(sys.executable).parent}"  # as in a container
    stand_in = f"env {bare} guarded-run --resumable --walltime 12s -- {QUICK} --steps 20 --step-time 0.5"
    job = slurm.submit(script.replace(launch, stand_in), *LAB_SIZE)
    assert job.wait() == "COMPLETED"
    assert job.restarts >= 1
    assert causes(job) == ["walltime"] * job.restarts + ["none"]


@pytest.mark.parametrize(
    "template", ["slurm.sbatch", pytest.param("slurm-nodes.sbatch", marks=pytest.mark.long)]
)
def test_the_templates_run(slurm, template):
    script = (ROOT / "config" / template).read_text().replace("--nproc-per-node 4", "--nproc-per-node 1")
    script = script.replace(" train.py\n", f" {TRAIN} --no-torch --out out\n")
    job = slurm.submit(script, *LAB_SIZE)
    assert (job.wait(), causes(job)) == ("COMPLETED", ["none"])


def test_a_healthy_job_hardly_troubles_the_controller(slurm):
    slurm.before_scontrol("*", 'echo "$*" >> calls')
    job = slurm.submit(f"guarded-run -- {QUICK} --steps 20 --step-time 0.5", "--time=10")
    assert job.wait() == "COMPLETED"
    assert (slurm.work / "calls").read_text().splitlines() == [f"show job {job.id}", "show partition main"]


def test_a_probe_reaches_every_node_and_its_gpus_however_they_were_asked_for(private_slurm):
    lab = private_slurm(gpus=4)
    (lab.work / "probe.py").write_text(
        "import os, subprocess; from guarded_run.schedulers.detect import detect\n"
        "report = ['sh', '-c', 'echo probe $(hostname) $CUDA_VISIBLE_DEVICES']\n"
        "subprocess.run(detect(os.environ).on_every_node(report), check=True)"
    )
    shapes = {
        "--gres=gpu:4": 4,
        "--gpus-per-node=2 --mem-per-gpu=50": 2,
        "--gpus-per-task=1 --ntasks-per-node=4": 4,
        "--gpus=8 --ntasks-per-gpu=1": 4,
        "--gpus=7": None,  # unequal numbers
    }
    for options, gpus in shapes.items():
        job = lab.submit("python probe.py", "--nodes=2", *options.split())
        assert job.wait() == "COMPLETED", job.log()
        seen = dict(re.findall(r"(?m)^probe (\S+) ?(.*)", job.log()))
        assert len(seen) == 2, options
        assert gpus is None or [len(devices.split(",")) for devices in seen.values()] == [gpus] * 2, options
