"""HTCondor: the deadline from the job's ad, and ways to leave that keep the sandbox's checkpoints.

| Exit                | The job runs again | Its sandbox then holds                     |
| the checkpoint code | at once, here      | everything                                 |
| 75, or an eviction  | anywhere           | what the last checkpoint exit had listed   |

So a job with a sandbox moves in two steps: a checkpoint exit, and 75 from the guard that is started next.
"""

import os
import shutil
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from pathlib import Path

import psutil

from guarded_run.causes import Cause
from guarded_run.errors import EXIT_RUN_AGAIN
from guarded_run.schedulers.calls import call
from guarded_run.schedulers.condor_ads import Ad, avoiding, more_memory
from guarded_run.schedulers.protocol import (
    Allocation,
    Changes,
    Interruption,
    Requeued,
    Scheduler,
    SchedulerError,
)

_MOVE_MARK = ".guarded-run-moves"
# CERN's names for run time limits.
_FLAVOURS = {
    "espresso": 1200,
    "microcentury": 3600,
    "longlunch": 7200,
    "workday": 28800,
    "tomorrow": 86400,
    "testmatch": 259200,
    "nextweek": 604800,
}
_STAYS_ON_MACHINE = (Cause.WALLTIME, Cause.PREEMPTED, Cause.HOST_OOM, Cause.SHM_EXHAUSTED)
_USE_SUBMIT = "guarded-run submit adds it"


class Condor(Scheduler):
    name = "htcondor"

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._ad_path = environ["_CONDOR_JOB_AD"]
        self._job = Ad.read(self._ad_path)
        self._machine = Ad.read(environ.get("_CONDOR_MACHINE_AD", ""))
        self._scratch = Path(environ.get("_CONDOR_SCRATCH_DIR") or os.path.dirname(self._ad_path)).resolve()
        self._has_sandbox = self._in_scratch(Path(environ.get("_CONDOR_JOB_IWD", ".")))
        # A checkpoint of the whole sandbox holds the ads too, and they overwrite those of a later start.
        self._is_stale = self._has_sandbox and Path(self._job.text("Iwd") or "").name != self._scratch.name
        self.job_id: str = f"{self._job.number('ClusterId')}.{self._job.number('ProcId')}"
        self.restarts = (self._job.number("NumJobStarts") or 0) + self._is_stale

    def run_id(self) -> str:
        return f"condor-{self.job_id}"

    def arrive(self, run_dir: Path) -> list[str]:
        return [
            f"{name} is an expression, so that limit is not known; pass --walltime"
            for name in ("AllowedExecuteDuration", "AllowedJobDuration", "MaxRuntime")
            if self._job.number(name) is None and self._job.expression(name) not in ("", "undefined")
        ]

    def allocation(self) -> Allocation:
        started, deadline = min(self._limits().values(), key=lambda limit: limit[1], default=(None, None))
        host = os.uname().nodename
        machine = (None if self._is_stale else self._machine.text("Machine")) or host
        return Allocation(
            started_at=started,
            deadline=deadline,
            nodes=(machine,),
            aliases={host: machine},
            leave_with=EXIT_RUN_AGAIN if self._is_moving else None,
            look_again_in=3600.0,  # the ad is a snapshot
        )

    def why_signalled(self) -> Interruption:
        """A vacate, a hold and condor_rm look alike, and no exit code can change what follows any of them."""
        cause = self._queued().cause or Cause.PREEMPTED
        return Interruption(cause, comes_back=cause is not Cause.CANCELLED)

    def requeue_obstacle(self, run_dir: Path, cause: Cause, changes: Changes) -> str | None:
        try:
            self._route(run_dir, cause)
            self._updates(cause, changes)
        except SchedulerError as error:
            return str(error)
        return None

    def requeue(self, run_dir: Path, cause: Cause, changes: Changes) -> Requeued:
        code, moves = self._route(run_dir, cause)
        changed: list[str] = []
        for name, (expression, diff) in self._updates(cause, changes).items():
            self._chirp("set_job_attr", name, expression)
            changed += diff
        if moves and code != EXIT_RUN_AGAIN:
            try:
                (self._scratch / _MOVE_MARK).write_bytes(os.fsencode(self._slot_mark))
            except OSError as error:
                raise SchedulerError(f"cannot write in the sandbox: {error.strerror}") from None
        note = "HTCondor will match the job anew" if moves else "a checkpoint exit starts the time limit anew"
        return Requeued(exit_code=code, changed=tuple(changed), note=note)

    def on_every_node(self, argv: Sequence[str]) -> list[str] | None:
        return None

    def _limits(self) -> dict[str, tuple[float, float]]:
        """The start and the end of each. Only "execute" starts anew with a checkpoint exit."""
        job, limits = self._job, {}
        matched = job.number("JobCurrentStartDate")
        started = float(matched) if matched and not self._is_stale else self._sandbox_made_at()
        flavour = _FLAVOURS.get(job.text("JobFlavour") or "")
        if whole := list(
            filter(None, [job.number("AllowedJobDuration"), job.number("MaxRuntime") or flavour])
        ):
            limits["job"] = started, started + min(whole)
        if seconds := job.number("AllowedExecuteDuration"):
            limits["execute"] = self._executing_since, self._executing_since + seconds
        return limits

    def _sandbox_made_at(self) -> float:
        """The machine's ad is written once; the job's is touched at each checkpoint exit."""
        with suppress(OSError):
            return os.stat(self._environ.get("_CONDOR_MACHINE_AD", "")).st_ctime
        return self._executing_since

    @property
    def _slot_mark(self) -> str:
        """Differs in the sandbox that a checkpoint is restored to."""
        return f"{os.uname().nodename} {self._scratch} {self._scratch.stat().st_ino}"

    @cached_property
    def _executing_since(self) -> float:
        """When the job's first process started. The ad's own date is missing, or an earlier run's."""
        top = psutil.Process()
        with suppress(psutil.Error):
            for parent in top.parents():
                if parent.environ().get("_CONDOR_JOB_AD") != self._ad_path:
                    break
                top = parent
        # Its age, and not its date: the boot time that dates are reckoned from drifts.
        return time.time() - (
            time.clock_gettime(time.CLOCK_BOOTTIME) - (top.create_time() - psutil.boot_time())
        )

    @cached_property
    def _is_moving(self) -> bool:
        with suppress(OSError):
            return (self._scratch / _MOVE_MARK).read_bytes() == os.fsencode(self._slot_mark)
        return False

    def _route(self, run_dir: Path, cause: Cause) -> tuple[int, bool]:
        """The exit code, and whether the job gives up its slot."""
        code = self._job.number("SuccessCheckpointExitCode")
        listed = self._job.files("TransferCheckpoint")
        limits = self._limits()
        # It stays only if the other limit has room for a good part of another round.
        can_stay = "execute" in limits and (
            "job" not in limits
            or limits["job"][1] - time.time() > (limits["execute"][1] - limits["execute"][0])
        )
        if cause is Cause.WALLTIME and code is not None and (can_stay or not limits):
            self._require_listed_files()
            return code, False
        if not self._job.reruns_on_75:
            missing = "checkpoint_exit_code" if can_stay and cause is Cause.WALLTIME else None
            raise SchedulerError(
                f"the job lacks {missing or 'on_exit_remove = ExitCode =!= 75'}; {_USE_SUBMIT}"
            )
        if not (self._has_sandbox or self._in_scratch(run_dir) or self._in_scratch(Path.cwd())):
            return EXIT_RUN_AGAIN, True
        if not self._has_sandbox:
            raise SchedulerError("it works in its scratch folder, which HTCondor does not save for this job")
        if code is None or listed is None:
            raise SchedulerError(
                "its sandbox would be lost without checkpoint_exit_code and transfer_checkpoint_files; "
                "guarded-run submit adds them"
            )
        if self._in_scratch(run_dir) and not any(
            run_dir.resolve().is_relative_to(self._scratch / p) for p in listed
        ):
            raise SchedulerError(
                f"{run_dir.name} would be lost, as transfer_checkpoint_files does not hold it"
            )
        self._require_listed_files()
        return code, True

    def _require_listed_files(self) -> None:
        """A checkpoint exit that cannot find one of them holds the job, and discards its sandbox."""
        listed = self._job.files("TransferCheckpoint")
        for path in (self._job.files("TransferOutput") if listed is None else listed) or ():
            if self._has_sandbox and not (self._scratch / path).exists():
                raise SchedulerError(
                    f"HTCondor would hold the job, as {path} is listed for transfer but missing"
                )

    def _updates(self, cause: Cause, changes: Changes) -> dict[str, tuple[str, list[str]]]:
        """For each attribute to change, its new expression and a diff."""
        updates = {}
        # The submit file may see to either by itself.
        memory_grows = "ExitCode" in self._job.expression("RequestMemory")
        machine_changes = "MachineAttrMachine0" in self._job.expression("Requirements")
        if changes.more_memory and not memory_grows:
            present = self._machine.number("Memory") or self._job.number("RequestMemory")
            wanted = more_memory(present, self._machine.number("TotalMemory"))
            self._requirements()  # shows that chirp works
            diff = [f"- request_memory = {present}", f"+ request_memory = {wanted}"]
            updates["RequestMemory"] = str(wanted), diff
        if changes.exclude and cause not in _STAYS_ON_MACHINE and not machine_changes:
            hosts = [*self.allocation().nodes, *changes.exclude]
            updates["Requirements"] = (
                f"({self._requirements()}) && {avoiding(hosts)}",
                [f"+ avoid {hosts[0]}"],
            )
        return updates

    def _requirements(self) -> str:
        if not self._job.is_true("WantIOProxy"):
            raise SchedulerError(f"the job may not change its ad without +WantIOProxy = true; {_USE_SUBMIT}")
        if self._is_stale:
            raise SchedulerError(
                "a restored sandbox cannot change its ad; name its transfer_checkpoint_files"
            )
        expression = self._chirp("get_job_attr", "Requirements").strip()
        if expression in ("", "(null)"):  # it fails with exit code 0
            raise SchedulerError("condor_chirp cannot read the job's ad")
        return expression

    def _chirp(self, *words: str) -> str:
        return call([self._program("condor_chirp"), *words], env=self._environ, tries=1)

    def _queued(self) -> Ad:
        """Few execute nodes can ask the schedd, and the vacate time is running."""
        schedd, _, _ = (self._job.text("GlobalJobId") or "").partition("#")
        wanted = ("-long", "-attributes", "JobStatus,HoldReasonCode,HoldReasonSubCode")
        with suppress(SchedulerError):
            argv = [self._program("condor_q"), "-name", schedd, self.job_id, *wanted]
            return Ad(call(argv, env=self._environ, tries=1, timeout=2))
        return Ad("")

    def _program(self, name: str) -> str:
        """A job has no PATH of its own."""
        folder = self._environ.get("_CONDOR_BIN", "/usr/bin")
        near = (
            folder,
            f"{folder}/../libexec",
            f"{folder}/../libexec/condor",
            f"{folder}/../lib/condor/libexec",
        )
        return (
            shutil.which(name, path=os.pathsep.join([*near, self._environ.get("PATH", os.defpath)])) or name
        )

    def _in_scratch(self, path: Path) -> bool:
        return path.resolve().is_relative_to(self._scratch)
