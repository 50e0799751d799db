"""Jobs from `guarded-run submit`, on the real HTCondor of `labs/condor-lab` and on `labs/pbs-standin`."""

import fcntl
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from integration.slurm_support import wait_until
from tests.support import GUARD, TRAIN, Workplace

LABS = Path(__file__).parent / "labs"
CONDOR_DIR = Path(os.environ.get("CONDOR_LAB_DIR", "/tmp/condor-lab"))
TRAINING = f"{sys.executable} {TRAIN} --no-torch --out out"


class Desk(Workplace):
    """A user's folder on a login node."""

    def run(self, *argv):
        done = self.call([str(word) for word in argv])
        assert done.returncode == 0, f"{argv}: {done.returncode}\n{done.stdout}{done.stderr}"
        return done.stdout

    def write(self, name, text):
        (self.path / name).write_text(text)
        (self.path / name).chmod(0o755)

    def submit(self, name, text, *words):
        self.write(name, text)
        job_id = self.run(GUARD, "submit", name, *words).strip()
        assert (self.path / name).read_text() == text
        return job_id

    def daemon_once(self):
        """What it said."""
        done = self.call([GUARD, "daemon", "--once"])
        assert done.returncode == 0, done.stderr
        return done.stderr

    def wait_for(self, condition, timeout=180):
        return wait_until(condition, timeout, self.explain)

    def wait_for_outcome(self, *outcomes):
        self.wait_for(
            lambda: (self.run_dir / "summary.json").exists() and self.summary["outcome"] in outcomes
        )

    def explain(self):
        logs = [*self.path.glob("*.out*"), *self.path.glob("*.o[0-9]*"), *self.path.glob("*.err")]
        return "\n".join(f"== {log.name}\n{log.read_text(errors='replace')[-3000:]}" for log in logs)

    def saved_step(self, folder=None):
        checkpoint = (folder or self.path) / "out" / "checkpoint.json"
        return json.loads(checkpoint.read_text())["step"] if checkpoint.exists() else 0

    @property
    def registered(self):
        return list(Path(self.env["XDG_STATE_HOME"]).glob("guarded-run/jobs/*/entry.json"))


class PbsDesk(Desk):
    def __init__(self, path):
        super().__init__(path)
        self.server = path / "pbs"
        subprocess.run([LABS / "pbs-standin", "install", self.server], check=True)
        self.env["PATH"] = f"{self.server / 'bin'}:{self.env['PATH']}"
        self.run_dir = path / "guarded-runs" / "pbs-0"

    def script(self, body, *directives):
        """A job gets none of its submitter's environment."""
        exports = [
            f"export {name}={self.env[name]}"
            for name in self.env
            if name.startswith(("XDG_", "TEST_", "OMPI_"))
        ]
        head = ["#!/bin/bash", *(f"#PBS {directive}" for directive in directives), *exports]
        return "\n".join([*head, f"PATH={Path(GUARD).parent}:$PATH", 'cd "$PBS_O_WORKDIR"', body, ""])

    @property
    def jobs(self):
        with (self.server / "jobs.json").open() as file:
            fcntl.flock(file, fcntl.LOCK_SH)
            return list(json.load(file).values())

    def end_job(self, job_id, exit_status):
        """As the server does, with no warning."""
        with (self.server / "jobs.json").open("r+") as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            jobs = json.load(file)
            jobs[job_id]["Kill_status"] = exit_status
            file.seek(0)
            json.dump(jobs, file)

    def wait_until_idle(self):
        self.wait_for(lambda: all(job["job_state"] == "F" for job in self.jobs))

    def close(self):
        self.run("qdel", *(f"{number}.pbshost" for number in range(len(self.jobs))))
        super().close()


class CondorDesk(Desk):
    """HTCondor runs nothing for root, so all of it is done as `nobody`."""

    def __init__(self, path):
        super().__init__(path)
        shutil.chown(path, "nobody")
        self.env |= {"PATH": f"{CONDOR_DIR / 'bin'}:{self.env['PATH']}", "HOME": str(path)}
        self.job_id = None

    def call(self, argv, **popen):
        return super().call(argv, user="nobody", group="nogroup", extra_groups=[], **popen)

    def submit_job(self, body, *lines, count=1):
        exports = (
            f"export PATH={Path(GUARD).parent}:/usr/bin:/bin XDG_STATE_HOME={self.env['XDG_STATE_HOME']}"
        )
        self.write("job.sh", f"#!/bin/bash\n{exports}\n{body}\n")
        common = ["executable = job.sh", "output = job.out", "error = job.err", "request_memory = 256"]
        self.job_id = self.submit("job.sub", "\n".join([*common, *lines, f"queue {count}\n"])) + ".0"
        self.run_dir = self.path / "guarded-runs" / f"condor-{self.job_id}"

    def ad(self, name):
        """None once the job has left the queue."""
        return self.run("condor_q", self.job_id, "-af", name).strip() or None

    def wait_until_gone(self):
        self.wait_for(lambda: self.ad("JobStatus") is None)

    def explain(self):
        return f"{self.ad('JobStatus')} {self.ad('HoldReason')}\n{super().explain()}"

    def close(self):
        if self.job_id:
            self.call(["condor_rm", self.job_id.partition(".")[0]])


@pytest.fixture
def pbs(tmp_path):
    desk = PbsDesk(tmp_path)
    yield desk
    desk.close()


@pytest.fixture
def condor():
    running = (CONDOR_DIR / "master.id").exists()
    assert running, f"no HTCondor lab in {CONDOR_DIR}; start one with: {LABS / 'condor-lab'} up"
    with tempfile.TemporaryDirectory(prefix="condor-job-") as folder:  # `nobody` cannot reach tmp_path
        desk = CondorDesk(Path(folder))
        yield desk
        desk.close()
