"""`submit` and the daemon on real Slurm."""

# ruff: noqa: F811

import contextlib
import random
import re
import resource
import subprocess
import time

import psutil
import pytest

from guarded_run.cli.main import main
from integration.batch_support import TRAINING, Desk
from integration.slurm_support import private_slurm, slurm  # noqa: F401
from tests.support import GUARD

SCRIPT = f"""#!/bin/bash
#SBATCH --no-requeue --output=job.out
guarded-run --resumable -- {TRAINING} --step-time 0.2 --save-every 2 --steps "$1"
"""


class SlurmDesk(Desk):
    def __init__(self, lab):
        super().__init__(lab.work)
        self.lab = lab
        self.env["SLURM_CONF"] = lab.env["SLURM_CONF"]

    def start_job(self, *words, script=SCRIPT):
        job = self.lab.job(self.submit("job.sbatch", script, *map(str, words)))
        self.run_dir = job.run_dir
        self.wait_for(self.saved_step)
        return job

    def job_ids(self):
        rows = self.run("squeue", "-h", "-t", "all", "-o", "%i %Z").splitlines()
        return sorted(row.split()[0] for row in rows if row.endswith(f" {self.path}"))

    def kill_job_processes(self, job_id):
        """All at the same instant, as when their machine dies."""
        doomed = []
        for process in self.processes():
            with contextlib.suppress(psutil.Error):
                if process.environ().get("SLURM_JOB_ID") == job_id:
                    process.suspend()
                    doomed.append(process)
        for process in doomed:
            with contextlib.suppress(psutil.Error):
                process.kill()

    def lose_node_of(self, job):
        self.lab.kill_node(job.show()["BatchHost"])
        guard = psutil.Process(self.summary["guard"]["pid"])
        next(parent for parent in guard.parents() if parent.name() == "slurmstepd").kill()
        self.kill_job_processes(job.id)

    def daemon(self):
        """With the bare environment of cron."""
        env = {name: self.env[name] for name in ("XDG_STATE_HOME", "XDG_CONFIG_HOME", "TEST_FOLDER")}
        return subprocess.Popen([GUARD, "daemon", "--interval", "0.2s"], env=env, cwd="/")


@pytest.fixture
def desk(slurm):
    desk = SlurmDesk(slurm)
    yield desk
    for job_id in desk.job_ids():
        slurm.job(job_id)
    desk.close()


@pytest.fixture
def private_desk(private_slurm):
    desks = []
    yield lambda extra="": desks.append(SlurmDesk(private_slurm(extra))) or desks[0]
    desks[0].close()


def kill_daemons_at_random(desk, done, longest_life, seed):
    """Two at a time, as on two login nodes. Returns how many were killed."""
    chance, killed = random.Random(seed), 0
    give_up = time.monotonic() + 150
    while not done():
        assert time.monotonic() < give_up, desk.explain()
        daemons = [desk.daemon(), subprocess.Popen([GUARD, "daemon", "--once"], env=desk.env)]
        time.sleep(chance.uniform(0.2, 1) * longest_life(killed // 2))
        for daemon in daemons:
            daemon.kill()
            daemon.wait()
            killed += 1
    return killed


def test_a_job_lost_with_its_node_is_resubmitted_once_by_daemons_that_keep_being_killed(private_desk):
    desk = private_desk()
    job = desk.start_job(40)
    node = job.show()["BatchHost"]
    desk.write("job.sbatch", "#!/bin/bash\nexit 9  # edited for the next experiment\n")
    desk.lose_node_of(job)
    assert job.wait() == "NODE_FAIL"
    desk.wait_for(lambda: time.time() > desk.summary["updated_at"] + 35)

    # Each pair lives a little longer, so the deaths fall on every stage, however slow the machine.
    kill_daemons_at_random(desk, lambda: len(desk.job_ids()) > 1, lambda turn: 0.15 + 0.03 * turn, seed=1)
    end = time.monotonic() + 3
    kill_daemons_at_random(desk, lambda: time.monotonic() > end, lambda turn: 1, seed=2)
    daemon = desk.daemon()
    desk.wait_for(lambda: not desk.registered)
    daemon.terminate()

    assert daemon.wait(60) in (0, -15)
    assert desk.job_ids() == [job.id, desk.summary["attempts"][1]["job_id"]]
    lost, second = desk.summary["attempts"]
    assert (lost["cause"], lost["ended_by"], lost["host"]) == ("node-failure", "lost", node)
    assert (desk.summary["outcome"], second["first_step"] > 1) == ("succeeded", True)
    assert desk.lab.job(second["job_id"]).show()["ExcNodeList"] == node
    assert "step 1/40" in (desk.path / "job.out").read_text()


def test_a_guard_that_runs_on_where_slurm_has_given_up_is_ended_first(private_desk):
    desk = private_desk()
    job = desk.start_job(9000)
    first_guard = psutil.Process(desk.summary["guard"]["pid"])
    desk.lab.kill_node(job.show()["BatchHost"])
    assert job.wait() == "NODE_FAIL"
    assert first_guard.is_running()

    desk.wait_for(lambda: "continues in job" in desk.daemon_once())
    assert not first_guard.is_running() or first_guard.status() == psutil.STATUS_ZOMBIE
    assert len(desk.job_ids()) == 2


def test_a_cancelled_job_stays_cancelled_though_its_guard_had_no_last_word(desk):
    job = desk.start_job(9000)
    psutil.Process(desk.summary["guard"]["pid"]).suspend()
    job.cancel()
    assert job.wait() == "CANCELLED"
    desk.kill_job_processes(job.id)
    desk.wait_for(lambda: desk.daemon_once() is not None and not desk.registered)
    assert (desk.summary["outcome"], desk.job_ids()) == ("cancelled", [job.id])


def test_an_end_that_nothing_explains_is_recorded_and_left(desk):
    job = desk.start_job(9000)
    desk.kill_job_processes(job.id)
    assert job.wait() == "FAILED"
    assert "nothing explains" in desk.daemon_once()
    assert (desk.summary["outcome"], desk.causes, desk.job_ids()) == ("failed", ["unknown"], [job.id])
    assert desk.summary["attempts"][0]["last_step"] >= desk.saved_step()
    assert not desk.registered


def test_one_task_of_an_array_gets_more_memory_from_outside(desk):
    script = f"""#!/bin/bash
#SBATCH --no-requeue --array=3-4 --mem=300M --export=XDG_STATE_HOME --comment=project
[ $SLURM_ARRAY_TASK_ID = 3 ] && exit
exec {GUARD} --resumable --max-restarts 0 --run-dir run-$SLURM_JOB_ID -- {TRAINING} --fault host-oom@8
"""
    task = desk.lab.job(desk.start_job(script=script).id + "_4")
    task.wait()
    (desk.run_dir,) = desk.path.glob("run-*")
    desk.wait_for(lambda: desk.daemon_once() is not None and not desk.registered)

    assert (desk.summary["outcome"], desk.causes) == ("succeeded", ["host-oom", "none"])
    sequel = desk.lab.job(desk.summary["attempts"][1]["job_id"]).show()
    assert (sequel["ArrayTaskId"], sequel["MinMemoryNode"]) == ("4", "600M")
    assert sequel["Comment"].startswith("project guarded-run:")
    assert len(desk.job_ids()) == 3


def test_submit_adds_append_mode_and_as_many_bad_nodes_as_the_job_can_spare(desk):
    for node in ("n4", "elsewhere", "n3", "n2"):
        desk.run(GUARD, "nodes", "--add", node)
    script = "#!/bin/bash\n#SBATCH -N 2 -x n1 -o job.out\necho $SLURM_OPEN_MODE $1\n"
    job = desk.lab.job(desk.submit("job.sbatch", script, "a b", "--", "--time=7"))
    assert job.wait() == "COMPLETED"
    assert (job.show()["ExcNodeList"], job.show()["TimeLimit"], job.log()) == (
        "n[1-2]",
        "00:07:00",
        "a a b\n",
    )


def test_slurms_refusal_is_one_line_and_registers_nothing(desk):
    desk.write("job.sbatch", "#!/bin/bash\n#SBATCH --partition=none\ntrue\n")
    done = desk.call([GUARD, "submit", "job.sbatch"])
    assert (done.returncode, done.stderr.count("\n"), desk.registered) == (125, 1, [])
    assert "invalid partition" in done.stderr


@pytest.mark.long
def test_many_runs_are_each_resubmitted_once_by_daemons_that_keep_being_killed(private_desk):
    desk = private_desk()
    script = SCRIPT.replace("--out out", "--out out$1").replace(
        '--steps "$1"', "--steps 6 --fault host-oom@4"
    )
    for number in range(20):
        desk.submit("job.sbatch", script.replace("--resumable", "--resumable --max-restarts 0"), str(number))
    desk.wait_for(lambda: not desk.run("squeue", "-h"))
    killed = kill_daemons_at_random(desk, lambda: not desk.registered, lambda turn: 0.5 + 0.02 * turn, seed=3)
    print(f"{killed} daemons were killed")
    assert len(desk.job_ids()) == 40
    assert len(list(desk.path.glob("out*/final.json"))) == 20


@pytest.mark.long
def test_a_round_over_a_thousand_real_jobs(private_desk, monkeypatch):
    desk = private_desk()
    desk.write("job.sbatch", SCRIPT)
    monkeypatch.chdir(desk.path)
    for name, value in desk.env.items():
        monkeypatch.setenv(name, value)
    for _ in range(1000):
        assert main(["submit", "--no-check", "job.sbatch", "--", "--hold"]) == 0
    desk.run("sdiag", "--reset")
    before = resource.getrusage(resource.RUSAGE_CHILDREN)
    assert desk.daemon_once() == ""
    after = resource.getrusage(resource.RUSAGE_CHILDREN)
    print(f"CPU seconds: {after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime:.2f}")
    assert re.findall(r"REQUEST_JOB\w+.*count:(\d+)", desk.run("sdiag")) == ["1"]
    assert len(desk.registered) == 1000


@pytest.mark.long
def test_a_job_that_slurm_requeues_by_itself_gets_no_twin(private_desk):
    desk = private_desk()
    job = desk.start_job(40, script=SCRIPT.replace("--no-requeue ", ""))
    daemon = desk.daemon()
    desk.lose_node_of(job)
    desk.wait_for(lambda: not desk.registered)
    daemon.terminate()
    assert (desk.summary["outcome"], desk.job_ids(), job.restarts) == ("succeeded", [job.id], 1)
