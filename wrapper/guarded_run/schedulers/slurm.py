"""Slurm: the deadline, why TERM came, and a requeue that a cancel always beats."""

import os
import re
import shutil
import threading
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from guarded_run.causes import Cause
from guarded_run.errors import EXIT_RUN_AGAIN
from guarded_run.schedulers import job_logs, storage
from guarded_run.schedulers.calls import call
from guarded_run.schedulers.hostlists import expand
from guarded_run.schedulers.protocol import (
    Allocation,
    Changes,
    Interruption,
    Requeued,
    Scheduler,
    SchedulerError,
)
from guarded_run.schedulers.scontrol import Record, number, scontrol, show
from guarded_run.schedulers.slurm_notices import Notices
from guarded_run.schedulers.slurm_resources import Memory, excludable, more_memory, read_pool

_ACTIVE = ("RUNNING", "SIGNALING", "SUSPENDED", "STOPPED", "CONFIGURING", "RESIZING")
_NO_LIMIT = 365 * 86400  # Slurm's end time for a job without a limit
_LOOK_EVERY = 120.0
_TERM_ARRIVES_WITHIN = 1.0
_PATIENTLY = 12  # tries: a few minutes, which outlasts a restart of the controller
# After these the job is better off on any nodes than stopped.
_ANY_NODES_WILL_DO = (Cause.WALLTIME, Cause.PREEMPTED, Cause.NODE_FAILURE, Cause.HOST_OOM)


class Slurm(Scheduler):
    name = "slurm"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._raw_id = environ["SLURM_JOB_ID"]
        array, task = environ.get("SLURM_ARRAY_JOB_ID"), environ.get("SLURM_ARRAY_TASK_ID")
        self._array_id = f"{array}_{task}" if array and task else None
        # One task has the id of its whole array, and a request with that id would reach them all.
        self._target = self._array_id if self._array_id and array == self._raw_id else self._raw_id
        self._has_scontrol = shutil.which("scontrol", path=environ.get("PATH")) is not None
        self._restarts = number(environ, "SLURM_RESTART_COUNT") or 0
        self._running: Record | None = None  # the newest record from while this run was the active one
        self._look_every: float | None = None
        self._requeued_at: float | None = None
        self._may_come_back = False
        self._was_cancelled = False
        self._ended_for_good = False
        self._run_dir: Path | None = None
        self._notices = Notices(self._raw_id, ())
        self._saving = threading.Lock()

    # A job submitted from inside another inherits that one's array and restart variables.

    @cached_property
    def job_id(self) -> str | None:  # type: ignore[override]
        job = self._known() if self._array_id else None
        return self._array_id if self._array_id and (job is None or "ArrayJobId" in job) else self._raw_id

    @cached_property
    def restarts(self) -> int:  # type: ignore[override]
        if self._restarts:
            self._known()
        return self._restarts

    def run_id(self) -> str:
        return f"slurm-{self.job_id}"

    def arrive(self, run_dir: Path) -> list[str]:
        self._run_dir = run_dir
        try:
            if self.restarts and (logs := self._logs()):
                restored = [job_logs.restore(log, run_dir) for log in logs]
                if not any(restored) and not self._appends():
                    job_logs.rebuild(logs, run_dir)
            self._notices = Notices(self._raw_id, job_logs.log_files(()))
        except OSError as error:
            return [f"the log from before the requeue could not be put back ({error}); it is in {run_dir}"]
        return []

    def has_failed(self, host: str) -> bool:
        return self._failed_among(host.partition(".")[0]) is not None

    def leave(self, run_dir: Path) -> None:
        if self._was_cancelled:
            self._uphold_cancel()
        if self._may_come_back:
            self._save_logs(run_dir)
        if self._requeued_at is not None:
            # Else the job script would go on to its next line, as if the training were over.
            time.sleep(max(0, self._requeued_at + _TERM_ARRIVES_WITHIN - time.monotonic()))
            self._save_logs(run_dir)

    def allocation(self) -> Allocation:
        job = self._read_if_possible()
        known = self._running or {}
        started = number(known, "StartTime") or number(self._environ, "SLURM_JOB_START_TIME")
        end = number(known, "EndTime") if known else number(self._environ, "SLURM_JOB_END_TIME")
        if started and end and end - started >= _NO_LIMIT:
            end = None
        node = self._environ.get("SLURMD_NODENAME")
        return Allocation(
            started_at=started,
            deadline=end,
            preempted="PreemptTime" in known,
            nodes=self._nodes(),
            aliases={os.uname().nodename.partition(".")[0]: node} if node else {},
            superseded=job is not None and self._was_requeued(job) and job.get("JobState") != "COMPLETING",
            look_again_in=self._pace(),
        )

    def why_signalled(self) -> Interruption:
        self._may_come_back = True
        job = self._read_if_possible(tries=2)
        if job is None:
            reason = self._notices.reason() or Interruption(Cause.CANCELLED)
            self._ended_for_good = not reason.comes_back
            return reason
        requeued = self._was_requeued(job)
        # Only a plain requeue would work then, and that would also undo a cancel.
        self._ended_for_good = not (
            requeued or job.get("JobState") in _ACTIVE or job.get("Reason") == "TimeLimit"
        )
        if requeued and self._run_dir:  # KILL may come before the job has stopped
            threading.Thread(target=self._save_logs, args=(self._run_dir,)).start()
        if requeued or job.get("Reason") == "NodeDown":
            failed = self._failed_among(self._hostlist())
            lost_node = failed is not None or not requeued
            return Interruption(Cause.NODE_FAILURE if lost_node else Cause.PREEMPTED, requeued, failed)
        if job.get("Reason") == "TimeLimit":
            return Interruption(Cause.WALLTIME)
        if "PreemptTime" in job and not self._cancelled_during_grace(job):
            return Interruption(Cause.PREEMPTED)
        self._may_come_back = False
        self._was_cancelled = job.get("JobState") not in _ACTIVE
        return Interruption(Cause.CANCELLED)

    def requeue_obstacle(self, run_dir: Path, cause: Cause, changes: Changes) -> str | None:
        job = self._known()
        if job and job.get("BatchFlag") == "0":
            return "Slurm requeues only batch jobs, and this one is interactive"
        if job and job.get("Requeue") == "0":
            return "requeueing is off for this job (sbatch --requeue turns it on)"
        if self._ended_for_good:
            return "Slurm has ended the job for good"
        if self._would_be_lost(run_dir):
            return f"{run_dir} would not outlive a requeue; put --run-dir on shared storage"
        must_move = bool(changes.exclude) and cause not in _ANY_NODES_WILL_DO
        if not (must_move or changes.more_memory):
            return None
        if job is None:
            return "without scontrol the job's nodes and memory cannot be changed"
        try:
            exclude, memory = self._possible(job, changes)
        except SchedulerError as error:
            return str(error)
        if isinstance(memory, str):
            return memory
        suspect = changes.exclude[0] if must_move else None
        if suspect in self._nodes() and suspect not in exclude:
            return f"the job cannot run without {suspect}: it asks for that node, or too few others fit it"
        return None

    def requeue(self, run_dir: Path, cause: Cause, changes: Changes) -> Requeued:
        """The job is never held. It cannot start again while we live, so the update is always in time."""
        self._may_come_back = True
        self._save_logs(run_dir)
        if self._known() is None:
            if self._notices.reason():
                return Requeued(exit_code=EXIT_RUN_AGAIN)
            note = "scontrol cannot be used here, so the job script must requeue on exit code 75"
            return Requeued(exit_code=EXIT_RUN_AGAIN, note=note)
        note = ""
        try:
            fields, changed = self._update_for(changes)
        except SchedulerError as error:
            fields, changed, note = [], [], f"requeued unchanged: {error}"
        job = self._request_requeue()
        if not self._was_requeued(job):
            if job.get("JobState") in _ACTIVE:
                raise SchedulerError("Slurm did not requeue the job")
            self._may_come_back, self._was_cancelled = False, True
            return Requeued(exit_code=143, cancelled=True)
        self._requeued_at = time.monotonic()
        try:
            if fields:
                scontrol(self._environ, "update", f"JobId={self._target}", *fields)
        except SchedulerError as error:
            if "already finished" in str(error):
                return Requeued(exit_code=143, cancelled=True)
            changed, note = [], f"requeued unchanged: {error}"
        return Requeued(exit_code=EXIT_RUN_AGAIN, changed=tuple(changed), note=note)

    def on_every_node(self, argv: Sequence[str]) -> list[str] | None:
        count = len(self._nodes())
        if not count or not shutil.which("srun", path=self._environ.get("PATH")):
            return None
        # Each option overrides something that the job's own variables would hand down to this step.
        return [
            *("srun", f"--jobid={self._raw_id}", "--job-name=guarded-run", "--overlap", "--mem=0"),
            *(f"--nodes={count}", f"--ntasks={count}", "--ntasks-per-node=1", "--cpus-per-task=1"),
            *("--cpu-bind=none", "--mpi=none", "--export=ALL", "--kill-on-bad-exit=0", "--wait=0"),
            *argv,
        ]

    def _read(self, tries: int = 3) -> Record:
        records = show(self._environ, "job", self._target, tries=tries)
        job = next((record for record in records if record.get("JobId") == self._raw_id), None)
        if job is None:
            raise SchedulerError(f"Slurm does not show job {self._raw_id}")
        if job.get("JobState") in _ACTIVE:
            if self._running is None:
                self._restarts = min(self._restarts, number(job, "Restarts") or 0)
            if not self._was_requeued(job):
                self._running = job
        return job

    def _read_if_possible(self, tries: int = 1) -> Record | None:
        if self._has_scontrol:
            with suppress(SchedulerError):
                return self._read(tries)
        return None

    def _known(self) -> Record | None:
        """What does not change while the job runs, at no cost after the first time."""
        return self._running or self._read_if_possible(tries=2)

    def _was_requeued(self, job: Record) -> bool:
        return (number(job, "Restarts") or 0) > self._restarts

    def _hostlist(self) -> str:
        return (self._running or {}).get("NodeList") or self._environ.get("SLURM_JOB_NODELIST", "")

    def _nodes(self) -> tuple[str, ...]:
        with suppress(SchedulerError):
            return tuple(expand(self._hostlist()))
        return ()

    def _pace(self) -> float:
        """The start of a grace period sends no signal to a job script, so it has to be looked for."""
        job = self._running or {}
        if self._look_every is None and "PreemptEligibleTime" in job:
            with suppress(SchedulerError):
                partitions = show(self._environ, "partition", job.get("Partition", ""), tries=1)
                grace = number(partitions[0], "GraceTime") if partitions else None
                # A QOS may have a grace period of its own.
                self._look_every = min(max(grace / 4, 5), _LOOK_EVERY) if grace else _LOOK_EVERY / 2
        return self._look_every or _LOOK_EVERY

    def _cancelled_during_grace(self, job: Record) -> bool:
        known = self._running or {}
        grace_ends = number(known, "EndTime") if "PreemptTime" in known else None
        ended = number(job, "EndTime") if job.get("JobState") not in _ACTIVE else None
        return bool(grace_ends and ended and ended < grace_ends)

    def _failed_among(self, hostlist: str) -> str | None:
        with suppress(SchedulerError):
            for node in show(self._environ, "node", hostlist, tries=1) if hostlist else ():
                if re.search(r"\bDOWN|NOT_RESPONDING", node.get("State", "")):
                    return node["NodeName"]
        return None

    def _request_requeue(self) -> Record:
        job = self._read(_PATIENTLY)
        if self._was_requeued(job):  # by Slurm, by the user, or by the framework
            return job
        if job.get("JobState") in _ACTIVE:
            # Without "Incomplete" this would revive a job that was cancelled a moment ago.
            scontrol(self._environ, "requeue", "Incomplete", self._target, tries=_PATIENTLY)
            job = self._read(_PATIENTLY)
        if job.get("Reason") == "TimeLimit" and not self._was_requeued(job):
            scontrol(self._environ, "requeue", self._target, tries=1)
            job = self._read(_PATIENTLY)
        return job

    def _possible(self, job: Record, changes: Changes) -> tuple[list[str], Memory | str | None]:
        pool = read_pool(self._environ, job)
        counts = re.findall(r"(?:^|,)([0-9]+)", self._environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        memory = more_memory(job, pool, max(map(int, counts), default=None)) if changes.more_memory else None
        per_node = memory.per_node if isinstance(memory, Memory) else 0
        return excludable(job, pool, changes.exclude, per_node), memory

    def _update_for(self, changes: Changes) -> tuple[list[str], list[str]]:
        """The fields for `scontrol update`, and the same as a diff."""
        job = self._running
        if job is None or not (changes.exclude or changes.more_memory):
            return [], []
        exclude, memory = self._possible(job, changes)
        updates = []
        if exclude:
            before = job.get("ExcNodeList")
            updates.append(("ExcNodeList", before, ",".join([before, *exclude] if before else exclude)))
        if isinstance(memory, Memory):
            updates.append((memory.field, str(memory.before), str(memory.after)))
        changed = [
            f"{sign} {field}={value}"
            for field, old, new in updates
            for sign, value in (("-", old), ("+", new))
            if value
        ]
        return [f"{field}={new}" for field, _, new in updates], changed

    def _uphold_cancel(self) -> None:
        """A framework that was saving its checkpoint may since have revived the job with a plain requeue."""
        job = self._read_if_possible()
        if job is not None and self._was_requeued(job):
            with suppress(SchedulerError):
                call(["scancel", self._target], env=self._environ)

    def _would_be_lost(self, run_dir: Path) -> bool:
        environ = self._environ
        temporary = environ.get("TMPDIR", "")
        own_temporary = re.search(rf"[/._-]{re.escape(self._raw_id)}(?:[/._]|$)", temporary)
        wiped = [environ.get("SLURM_TMPDIR"), temporary if own_temporary else None]
        if any(folder and run_dir.resolve().is_relative_to(Path(folder).resolve()) for folder in wiped):
            return True
        if (self._running or {}).get("ReqNodeList") == os.uname().nodename:
            return False
        places = [environ[name] for name in ("HOME", "SLURM_SUBMIT_DIR") if name in environ]
        return storage.stays_behind(run_dir, places, storage.file_systems())

    def _appends(self) -> bool:
        return self._environ.get("SLURM_OPEN_MODE") == "a"

    def _logs(self) -> list[Path]:
        job = self._known() or {}
        named = [job[name] for name in ("StdOut", "StdErr") if name in job]
        safe = {Path(os.path.realpath(name)) for name in named} if self._appends() else set()
        return [log for log in job_logs.log_files(named) if log not in safe]

    def _save_logs(self, run_dir: Path) -> None:
        for log in self._logs():
            with self._saving, suppress(OSError):  # a full disk must not cost the requeue too
                job_logs.save(log, run_dir)
