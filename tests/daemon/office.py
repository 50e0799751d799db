"""A registry, run folders and a Slurm made of files, whose rows have the shape of the real squeue's."""

import os
import time

from guarded_run.causes import Cause
from guarded_run.daemon.registry import Registry
from guarded_run.daemon.rounds import Round
from guarded_run.daemon.submitting import submit
from guarded_run.records.folder import RunFolder
from guarded_run.records.recorder import Recorder
from guarded_run.records.redaction import Redactor
from guarded_run.records.state import RunState
from guarded_run.schedulers import mailbox
from guarded_run.schedulers.queue import Submission
from guarded_run.schedulers.slurm_queue import SlurmQueue
from guarded_run.settings import Settings
from guarded_run.summary import Attempt, Guard, Summary

ROW = "{id}|{id}|N/A|{state}|n1|main|n1|1|1|cpu=1,mem=100M,node=1,billing=1|100M|{comment}\n"
COMMANDS = {
    "squeue": "[ ! -e down ] || { echo 'Invalid user' >&2; exit 1; }; cat queue",
    "sacct": "cat accounts",
    "scontrol": "echo ClusterName = $(cat cluster)",
    "sinfo": "echo n1 n2",
    "sbatch": """
comment='(null)'
for word; do case $word in --test-only) exit;; --comment=*) comment=${word#*=};; esac; done
[ ! -e refuse ] || { echo 'sbatch: error: QOSMaxSubmitJobPerUserLimit' >&2; exit 1; }
while [ -e slow ]; do sleep 0.05; done
echo "$*" >> submitted
id=$(wc -l < submitted)
echo "$id|$id|N/A|PENDING|n/a|main||1|1|cpu=1,mem=100M,node=1,billing=1|100M|$comment" >> queue
[ ! -e lose-answer ] || { echo 'sbatch: error: Socket timed out on send/recv operation' >&2; exit 1; }
echo $id""",
}


class Office:
    def __init__(self, path, monkeypatch):
        self.path, self.slurm = path, path / "slurm"
        self.slurm.mkdir(parents=True)
        for name, body in COMMANDS.items():
            (self.slurm / name).write_text(f"#!/bin/sh\ncd {self.slurm}; echo {name} >> calls\n{body}\n")
            (self.slurm / name).chmod(0o755)
        for name, content in {"queue": "", "accounts": "", "submitted": "", "cluster": "lab"}.items():
            (self.slurm / name).write_text(content)
        monkeypatch.setenv("XDG_STATE_HOME", str(path / "state"))
        monkeypatch.setenv("XDG_CONFIG_HOME", str(path / "config"))
        self.environ = {"PATH": f"{self.slurm}:/usr/bin:/bin"}
        self.folder = RunFolder(path / "run")
        self.registry = Registry()
        self.said = []

    def submit(self, **environ):
        (self.path / "job.sbatch").write_text("#!/bin/sh\n#SBATCH -N1\n")
        submission = Submission(script="job.sbatch", cwd=str(self.path), environ=self.environ | environ)
        return submit(submission, SlurmQueue(self.environ)).batch

    def guard_runs(self, job_id="1", *, minutes=1, log="", heard_ago=60, earlier=(), **settings):
        """Leaves what a guard leaves when it is lost."""
        ended = time.time() - heard_ago
        began = ended - 60 * minutes
        attempt = Attempt(
            number=len(earlier) + 1,
            command=["python", "train.py"],
            job_id=job_id,
            started_at=began,
            first_step_at=began,
            last_step_at=ended,
            first_step=1,
            last_step=10,
        )
        summary = Summary(attempts=[*earlier, attempt], guard=Guard("n1", os.getpid(), 0))
        state = RunState(
            command=attempt.command, cwd=str(self.path), settings=Settings(**settings), job_id=job_id
        )
        self.folder.attempt(attempt.number).mkdir(parents=True, exist_ok=True)
        self.folder.output(attempt.number).write_text(log)
        os.utime(self.folder.output(attempt.number), (ended, ended))
        self.recorder = Recorder(self.folder, summary, state, Redactor())
        self.publish(ended)
        first_entry = min(self.registry.entries(self.said.append), key=lambda entry: entry.submitted_at)
        mailbox.announce({mailbox.VARIABLE: first_entry.mailbox}, self.folder.path)

    def guard_ends(self, outcome, cause=Cause.NONE, *, requeue_refused=False):
        attempt = self.recorder.summary.attempts[-1]
        attempt.cause, attempt.ended_by, attempt.ended_at = cause, "guard", time.time()
        attempt.action = "requeue" if outcome == "requeued" else "stop"
        self.recorder.summary.outcome, self.recorder.state.requeue_refused = outcome, requeue_refused
        self.publish(time.time())

    def publish(self, at):
        self.recorder.publish()
        text = self.folder.summary_json.read_text()
        self.folder.summary_json.write_text(text.replace(repr(self.recorder.summary.updated_at), repr(at)))

    def job_is(self, state, job_id="1"):
        """None: Slurm has forgotten it."""
        rows = (self.slurm / "queue").read_text().splitlines(keepends=True)
        own = [row for row in rows if row.startswith(f"{job_id}|")]
        comment = own[0].rstrip().rpartition("|")[2]
        new = [ROW.format(id=job_id, state=state, comment=comment)] if state else []
        (self.slurm / "queue").write_text("".join([*(row for row in rows if row not in own), *new]))

    def round(self):
        done = Round(self.registry, self.said.append, lambda: None)
        done.run()
        return done

    @property
    def submissions(self):
        return (self.slurm / "submitted").read_text().splitlines()

    @property
    def summary(self):
        return self.folder.read_summary()

    @property
    def is_watched(self):
        return any(path.is_dir() for path in self.registry.path.iterdir())
