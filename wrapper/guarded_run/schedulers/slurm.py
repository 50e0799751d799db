"""Slurm: the deadline, why TERM came, and a requeue that a cancel always beats."""

import os
import re
import shutil
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

from guarded_run.causes import Cause
from guarded_run.errors import EXIT_RUN_AGAIN
from guarded_run.schedulers import job_logs, job_script, storage
from guarded_run.schedulers.protocol import (
    Allocation,
    Changes,
    Interruption,
    Requeued,
    Scheduler,
    SchedulerError,
)
from guarded_run.schedulers.scontrol import Record, number, scontrol, show
from guarded_run.schedulers.slurm_job import ACTIVE, OwnJob
from guarded_run.schedulers.slurm_notices import Notices
from guarded_run.schedulers.slurm_resources import Memory, excludable, more_memory, read_pool

_NO_LIMIT = 365 * 86400  # Slurm's end time for a job without a limit
_LOOK_EVERY = 120.0
# After these the job is better off on any nodes than stopped.
_ANY_NODES_WILL_DO = (Cause.WALLTIME, Cause.PREEMPTED, Cause.NODE_FAILURE, Cause.HOST_OOM)


class Slurm(Scheduler):
    name = "slurm"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._job = OwnJob(environ)
        self._look_every: float | None = None
        self._may_come_back = False
        self._was_cancelled = False
        self._ended_for_good = False
        self._run_dir: Path | None = None
        self._notices = Notices(self._job.raw_id, ())
        self._outlives_term = False
        self._saving = threading.Lock()

    # A job submitted from inside another inherits that one's array and restart variables.

    @cached_property
    def job_id(self) -> str | None:  # type: ignore[override]
        job = self._job.known() if self._job.array_id else None
        return (
            self._job.array_id
            if self._job.array_id and (job is None or "ArrayJobId" in job)
            else self._job.raw_id
        )

    @cached_property
    def restarts(self) -> int:  # type: ignore[override]
        if self._job.restarts:
            self._job.known()
        return self._job.restarts

    def run_id(self) -> str:
        return f"slurm-{self.job_id}"

    def arrive(self, run_dir: Path) -> list[str]:
        self._run_dir = run_dir
        if self._environ.get("ENVIRONMENT") == "BATCH" and (
            script := number(self._environ, "SLURM_TASK_PID")
        ):
            self._outlives_term = job_script.keep_alive(script, self._job.is_ending)
        try:
            if self.restarts and (logs := self._logs()):
                restored = [job_logs.restore(log, run_dir) for log in logs]
                if not any(restored) and not self._appends():
                    job_logs.rebuild(logs, run_dir)
            self._notices = Notices(self._job.raw_id, job_logs.log_files(()))
        except OSError as error:
            return [f"the log from before the requeue could not be put back ({error}); it is in {run_dir}"]
        return []

    def has_failed(self, host: str) -> bool:
        return self._job.failed_among(host.partition(".")[0]) is not None

    def leave(self, run_dir: Path) -> None:
        if self._was_cancelled:
            self._job.uphold_cancel()
        if self._may_come_back:
            self._save_logs(run_dir)

    def allocation(self) -> Allocation:
        job = self._job.read_if_possible()
        known = self._job.running or {}
        started = number(known, "StartTime") or number(self._environ, "SLURM_JOB_START_TIME")
        end = number(known, "EndTime") if known else number(self._environ, "SLURM_JOB_END_TIME")
        if started and end and end - started >= _NO_LIMIT:
            end = None
        node = self._environ.get("SLURMD_NODENAME")
        return Allocation(
            started_at=started,
            deadline=end,
            preempted="PreemptTime" in known,
            nodes=self._job.nodes(),
            aliases={os.uname().nodename.partition(".")[0]: node} if node else {},
            superseded=job is not None
            and self._job.was_requeued(job)
            and job.get("JobState") != "COMPLETING",
            look_again_in=self._pace(),
        )

    def why_signalled(self) -> Interruption:
        self._may_come_back = True
        job = self._job.read_if_possible(tries=2)
        if job is None:
            reason = self._notices.reason() or Interruption(Cause.CANCELLED)
            self._ended_for_good = not reason.comes_back
            return reason
        requeued = self._job.was_requeued(job)
        # Only a plain requeue would work then, and that would also undo a cancel.
        self._ended_for_good = not (
            requeued or job.get("JobState") in ACTIVE or job.get("Reason") == "TimeLimit"
        )
        if requeued and self._run_dir:  # KILL may come before the job has stopped
            threading.Thread(target=self._save_logs, args=(self._run_dir,)).start()
        if requeued or job.get("Reason") == "NodeDown":
            failed = self._job.failed_among(self._job.hostlist())
            lost_node = failed is not None or not requeued
            return Interruption(Cause.NODE_FAILURE if lost_node else Cause.PREEMPTED, requeued, failed)
        if job.get("Reason") == "TimeLimit":
            return Interruption(Cause.WALLTIME)
        if "PreemptTime" in job and not self._cancelled_during_grace(job):
            return Interruption(Cause.PREEMPTED)
        self._may_come_back = False
        self._was_cancelled = job.get("JobState") not in ACTIVE
        return Interruption(Cause.CANCELLED)

    def requeue_obstacle(self, run_dir: Path, cause: Cause, changes: Changes) -> str | None:
        job = self._job.known()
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
        if suspect in self._job.nodes() and suspect not in exclude:
            return f"the job cannot run without {suspect}: it asks for that node, or too few others fit it"
        return None

    def requeue(self, run_dir: Path, cause: Cause, changes: Changes) -> Requeued:
        """The job is never held. It cannot start again while we live, so the update is in time."""
        self._may_come_back = True
        self._save_logs(run_dir)
        if self._job.known() is None:
            if self._notices.reason():
                return Requeued(exit_code=EXIT_RUN_AGAIN)
            note = "scontrol cannot be used here, so the job script must requeue on exit code 75"
            return Requeued(exit_code=EXIT_RUN_AGAIN, note=note)
        note = ""
        try:
            fields, changed = self._update_for(changes)
        except SchedulerError as error:
            fields, changed, note = [], [], f"requeued unchanged: {error}"
        job = self._job.request_requeue(() if self._outlives_term else fields)
        if not self._job.was_requeued(job):
            if job.get("JobState") in ACTIVE:
                raise SchedulerError("Slurm did not requeue the job")
            self._may_come_back, self._was_cancelled = False, True
            return Requeued(exit_code=143, cancelled=True)
        try:
            if fields:
                scontrol(self._environ, "update", f"JobId={self._job.target}", *fields)
        except SchedulerError as error:
            if "already finished" in str(error):
                return Requeued(exit_code=143, cancelled=True)
            changed, note = [], f"requeued unchanged: {error}"
        return Requeued(exit_code=EXIT_RUN_AGAIN, term_follows=True, changed=tuple(changed), note=note)

    def on_every_node(self, argv: Sequence[str]) -> list[str] | None:
        count = len(self._job.nodes())
        if not count or not shutil.which("srun", path=self._environ.get("PATH")):
            return None
        return self._job.step(count, argv, with_gpus=True)

    def _pace(self) -> float:
        """The start of a grace period sends no signal to a job script, so it has to be looked for."""
        job = self._job.running or {}
        if self._look_every is None and "PreemptEligibleTime" in job:
            with suppress(SchedulerError):
                partitions = show(self._environ, "partition", job.get("Partition", ""), tries=1)
                grace = number(partitions[0], "GraceTime") if partitions else None
                # A QOS may have a grace period of its own.
                self._look_every = min(max(grace / 4, 5), _LOOK_EVERY) if grace else _LOOK_EVERY / 2
        return self._look_every or _LOOK_EVERY

    def _cancelled_during_grace(self, job: Record) -> bool:
        known = self._job.running or {}
        grace_ends = number(known, "EndTime") if "PreemptTime" in known else None
        ended = number(job, "EndTime") if job.get("JobState") not in ACTIVE else None
        return bool(grace_ends and ended and ended < grace_ends)

    def _possible(self, job: Record, changes: Changes) -> tuple[list[str], Memory | str | None]:
        pool = read_pool(self._environ, job)
        counts = re.findall(r"(?:^|,)([0-9]+)", self._environ.get("SLURM_JOB_CPUS_PER_NODE", ""))
        memory = more_memory(job, pool, max(map(int, counts), default=None)) if changes.more_memory else None
        per_node = memory.per_node if isinstance(memory, Memory) else 0
        return excludable(job, pool, changes.exclude, per_node), memory

    def _update_for(self, changes: Changes) -> tuple[list[str], list[str]]:
        """The fields for `scontrol update`, and the same as a diff."""
        job = self._job.running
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

    def _would_be_lost(self, run_dir: Path) -> bool:
        environ = self._environ
        temporary = environ.get("TMPDIR", "")
        own_temporary = re.search(rf"[/._-]{re.escape(self._job.raw_id)}(?:[/._]|$)", temporary)
        wiped = [environ.get("SLURM_TMPDIR"), temporary if own_temporary else None]
        if any(folder and run_dir.resolve().is_relative_to(Path(folder).resolve()) for folder in wiped):
            return True
        if (self._job.running or {}).get("ReqNodeList") == os.uname().nodename:
            return False
        places = [environ[name] for name in ("HOME", "SLURM_SUBMIT_DIR") if name in environ]
        return storage.stays_behind(run_dir, places, storage.file_systems())

    def _appends(self) -> bool:
        return self._environ.get("SLURM_OPEN_MODE") == "a"

    def _logs(self) -> list[Path]:
        job = self._job.known() or {}
        named = [job[name] for name in ("StdOut", "StdErr") if name in job]
        safe = {Path(os.path.realpath(name)) for name in named} if self._appends() else set()
        return [log for log in job_logs.log_files(named) if log not in safe]

    def _save_logs(self, run_dir: Path) -> None:
        for log in self._logs():
            with self._saving, suppress(OSError):  # a full disk must not cost the requeue too
                job_logs.save(log, run_dir)
