"""The guard, `submit` and the daemon under stand-in PBS commands, and a real mpirun."""

# ruff: noqa: F811

import json
import sys

import pytest

from integration.batch_support import TRAINING, pbs  # noqa: F401
from tests.support import ROOT

GUARDED = f"guarded-run --resumable --cleanup-margin 8s -- {TRAINING} --step-time 0.1"
SHORT = "-l walltime=00:00:20"
TOKEN = "hf_" + "Zq8" * 12


def qsub(pbs, text, *options):
    pbs.write("job.pbs", text)
    return pbs.run("qsub", *options, "job.pbs").strip()


def test_too_many_ranks_is_corrected_well_inside_the_walltime(pbs):
    pbs.write("litgpt", f"#!{sys.executable}\n{(ROOT / 'integration/jobs/litgpt_standin.py').read_text()}")
    litgpt = f"./litgpt finetune_full model --access_token {TOKEN} --devices=4 --num_nodes=1"
    # This Open MPI cannot ask PBS for the slots.
    mpirun = 'mpirun --hostfile "$PBS_NODEFILE" --bind-to none -output-filename ranks'
    script = pbs.script(f"guarded-run -- {mpirun} {litgpt}", "-l select=1:mpiprocs=12", "-l walltime=10:00")
    qsub(pbs, script)
    pbs.wait_until_idle()

    first, second = pbs.summary["attempts"]
    assert (first["cause"], second["cause"], pbs.jobs[0]["Exit_status"]) == ("gpu-mapping", "none", 0)
    assert "ppr:4:node" in second["command"]
    assert pbs.summary["deadline"] == pbs.jobs[0]["stime"] + 600
    for name in ("summary.json", "summary.md", "events.jsonl"):
        assert TOKEN not in (pbs.run_dir / name).read_text()


def test_a_walltime_resubmission_continues_in_the_same_run_folder(pbs):
    body = f'echo "note: $NOTE $RUN"\nguarded-run -- /bin/echo preparing\n{GUARDED} --steps 220'
    pbs.run_dir = pbs.run_dir.with_name("pbs-0-2")
    script = pbs.script(body, "-l select=1:ncpus=2:mem=200mb", "-o job.out")
    qsub(pbs, script, "-l", "walltime=20", "-v", "NOTE='a, -q b',RUN=007", "-N", "my job")
    pbs.write("job.pbs", "exit 9  # edited for the next experiment\n")
    pbs.wait_until_idle()

    first, *_, last = pbs.summary["attempts"]
    assert (pbs.summary["outcome"], first["cause"], first["job_id"]) == ("succeeded", "walltime", "0.pbshost")
    assert last["job_id"] == f"{len(pbs.jobs) - 1}.pbshost" != first["job_id"]
    assert pbs.summary["attempts"][1]["first_step"] > first["last_step"] - 6
    assert len({json.dumps([job["Resource_List"], job["Job_Name"]]) for job in pbs.jobs}) == 1
    assert "step 1/220" in (pbs.path / "job.out").read_text()
    assert "note: a, -q b 007\n" in (pbs.path / "job.out.after-0").read_text()


def test_a_successor_gets_more_memory(pbs):
    qsub(pbs, pbs.script(f"{GUARDED} --fault host-oom@8", "-l select=1:ncpus=2:mem=200mb"))
    pbs.wait_until_idle()
    assert pbs.causes == ["host-oom", "none"]
    assert pbs.jobs[1]["Resource_List"]["select"] == "1:ncpus=2:mem=400mb"


def test_qdel_ends_the_run(pbs):
    job_id = qsub(pbs, pbs.script(f"{GUARDED} --steps 9000"))
    pbs.wait_for(pbs.saved_step)
    pbs.run("qdel", job_id)
    pbs.wait_until_idle()
    assert (pbs.summary["outcome"], len(pbs.jobs)) == ("cancelled", 1)


def test_qdel_wins_even_after_the_guard_has_queued_a_successor(pbs):
    body = f'{GUARDED} --fault ecc@8\n[ "$PBS_JOBID" != 0.pbshost ] || {{ touch left; sleep 200; }}'
    job_id = qsub(pbs, pbs.script(body))
    pbs.wait_for((pbs.path / "left").exists)
    pbs.run("qdel", job_id)
    pbs.wait_until_idle()
    assert (pbs.summary["outcome"], pbs.causes, len(pbs.jobs)) == ("cancelled", ["gpu-hardware"], 2)


def test_a_managers_rerun_gets_no_successor(pbs):
    job_id = qsub(pbs, pbs.script(f"{GUARDED} --steps 60"))
    pbs.wait_for(pbs.saved_step)
    pbs.run("qrerun", job_id)
    pbs.wait_until_idle()
    assert (pbs.causes, len(pbs.jobs)) == (["preempted", "none"], 1)


@pytest.mark.parametrize("history", [True, False], ids=["history", "no-history"])
def test_the_daemon_resubmits_where_jobs_may_not(pbs, history):
    (pbs.server / "no-qsub-in-jobs").touch()
    if not history:
        (pbs.server / "no-history").touch()
    script = pbs.script(f'echo "seed $SEED"\n{GUARDED} --steps 220', SHORT, "-v SEED=7", "-o job.out")
    pbs.submit("job.pbs", script)
    while pbs.registered:
        pbs.wait_until_idle()
        pbs.daemon_once()

    assert (pbs.summary["outcome"], pbs.causes[0]) == ("succeeded", "walltime")
    assert pbs.summary["attempts"][0]["reason"] == "by the daemon"
    assert len(pbs.jobs) == len(pbs.causes)
    assert "seed 7" in (pbs.path / "job.out.after-0").read_text()


def test_the_daemon_follows_a_successor_and_sees_it_killed_for_memory(pbs):
    pbs.submit("job.pbs", pbs.script(f"{GUARDED} --steps 150 --fault ecc@8", "-l select=1:mem=1gb"))
    pbs.wait_for(lambda: pbs.saved_step() > 10)
    assert (pbs.daemon_once(), len(pbs.jobs)) == ("", 2)
    pbs.end_job("1.pbshost", -27)
    pbs.wait_until_idle()
    pbs.wait_for(lambda: "continues in job 2.pbshost" in pbs.daemon_once())

    assert pbs.causes[:2] == ["gpu-hardware", "host-oom"]
    assert pbs.jobs[2]["Resource_List"]["select"] == "1:mem=2048mb"
