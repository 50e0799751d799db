"""One submitit task's guard: its run folder, submitit's signals, and the way out before a requeue."""

import os
import re
import select
import signal
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import chdir, contextmanager, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, NamedTuple

import psutil
from submitit import JobEnvironment
from submitit.local.local import LOCAL_REQUEUE_RETURN_CODE

from guarded_run.api import GuardProcess, Word, run
from guarded_run.cluster.roles import role
from guarded_run.commands.outputs import describe
from guarded_run.errors import EXIT_RUN_AGAIN
from guarded_run.locations import RUNS_FOLDER
from guarded_run.probing.machine import FILES
from guarded_run.records.folder import RunFolder
from guarded_run.records.markdown import failure_line
from guarded_run.schedulers.detect import detect
from guarded_run.schedulers.submitit_local import RESTARTS_VARIABLE
from guarded_run.settings_sources import load_settings
from guarded_run.summary import Summary
from guarded_run.supervisor.claiming import folder_path

_DEFAULT_WARNING = {"slurm": 90, "local": 30}  # submitit's signal_delay_s
_WARNING_EARLY_BY = {"slurm": 60, "local": 5}


class GuardedJobError(RuntimeError):
    """The guard gave up, or the job was cancelled. submitit passes on only the text."""

    def __init__(self, summary: Summary) -> None:
        super().__init__(summary)
        self.summary = summary

    def __str__(self) -> str:
        summary = self.summary
        lines = [f"{summary.outcome}, exit code {summary.exit_code}"]
        for last in summary.attempts[-1:]:
            lines = [f"{lines[0]}: {failure_line(last)}", last.reason, *last.advice]
        if summary.run_dir:
            lines.append(f"The summary is in {RunFolder(Path(summary.run_dir)).summary_md}")
        return "\n".join(filter(None, lines))


class Options(NamedTuple):
    env: dict[str, str]
    cwd: str | None
    config: str | None
    settings: dict[str, object]

    @classmethod
    def checked(
        cls, env: Mapping[str, str] | None, cwd: Word | None, config: Word | None, settings: dict[str, object]
    ) -> "Options":
        """A mistake shows at once, not after the wait in the queue."""
        plain = {
            name: value.total_seconds() if isinstance(value, timedelta) else value
            for name, value in settings.items()
        }
        file = os.path.abspath(config) if config else None
        load_settings(plain, file)
        variables = {name: str(value) for name, value in (env or {}).items()}
        return cls(variables, os.fspath(cwd) if cwd else None, file, plain)


class Task:
    """Outside submitit, and under its debug executor, `job` is None and the guard simply runs."""

    def __init__(self, options: Options) -> None:
        self._options = options
        self.environ = os.environ | options.env
        self.job = JobEnvironment() if os.environ.get("SUBMITIT_EXECUTOR", "debug") != "debug" else None
        self._is_local = self.job is not None and self.job.cluster == "local"
        if self.job and self._is_local:
            self.environ[RESTARTS_VARIABLE] = str(_count_start(self.job))
        self._scheduler = detect(self.environ)
        self._signals: list[int] = []
        with chdir(options.cwd or "."):
            self.settings = load_settings(options.settings, options.config, self.environ)
        self.overrides: dict[str, object] = {}

    def supervise(self, command: Sequence[str]) -> Summary:
        summary = self._supervise_in(self.job, command) if self.job else run(command, **self._arguments())
        if summary.outcome != "succeeded":
            raise GuardedJobError(summary)
        return summary

    def _arguments(self) -> dict[str, Any]:
        options = self._options
        return {"env": self.environ, "cwd": options.cwd, "config": options.config} | (
            options.settings | self.overrides
        )

    def _run_dir(self, job: JobEnvironment) -> str:
        """All jobs of a `map_array` are given the same setting."""
        wanted = self.settings.run_dir
        if not wanted:
            return os.path.join(RUNS_FOLDER, self._scheduler.run_id() or f"submitit-{job.job_id}")
        if "%j" not in wanted and job.array_job_id:
            wanted = os.path.join(wanted, "%j")
        return wanted.replace("%j", job.job_id)

    def _supervise_in(self, job: JobEnvironment, command: Sequence[str]) -> Summary:
        run_dir = self._run_dir(job)
        self.overrides |= {"run_dir": run_dir, **self._time_settings(job)}
        with chdir(self._options.cwd or "."):
            part = role(self.environ, describe(command, self.environ, FILES))
            folder = RunFolder(folder_path(run_dir, self._scheduler, part, command))
        if job.global_rank == 0:
            folder.requeue_request.unlink(missing_ok=True)
        warning = signal.Signals[f"SIG{job.USR_SIG}"]
        with _restored(warning, signal.SIGTERM):
            signal.signal(signal.SIGTERM, self._note)
            # Without cgroups Slurm warns every process of the task, and a launcher would die of it.
            signal.signal(warning, signal.SIG_IGN)
            guard = GuardProcess(command, **self._arguments())
            signal.signal(warning, self._note)
            try:
                self._watch(guard, job, folder)
                summary = guard.wait()
            except ChildProcessError:
                self._leave_if_requeued()
                raise
            finally:
                guard.cancel()
        # A result file, even of an error, would tell the Job handle that the job is over.
        if summary.outcome == "requeued" or (not summary.run_dir and summary.exit_code == EXIT_RUN_AGAIN):
            self._leave()
        if summary.outcome != "succeeded":
            self._leave_if_requeued()
        return summary if summary.run_dir else _leaders_summary(folder, summary)

    def _time_settings(self, job: JobEnvironment) -> dict[str, object]:
        chosen: dict[str, object] = {}
        walltime = self.settings.walltime or float("inf")
        if self._is_local:
            walltime = chosen["walltime"] = min(walltime, max(self._time_left(), 1))
        # Whoever changed signal_delay_s knows how long a save takes.
        seconds = _warning_seconds(job)
        if seconds != _DEFAULT_WARNING.get(job.cluster) and 0 < seconds < walltime:
            chosen["cleanup_margin"] = self.settings.cleanup_margin or seconds
        return chosen

    def _time_left(self) -> float:
        if self._is_local:
            end = psutil.Process().create_time() + int(os.environ["SUBMITIT_LOCAL_TIMEOUT_S"])
            return end - time.time()
        return (self._scheduler.allocation().deadline or float("inf")) - time.time()

    def _note(self, number: int, frame: object) -> None:
        self._signals.append(number)

    def _watch(self, guard: GuardProcess, job: JobEnvironment, folder: RunFolder) -> None:
        seen, was_warned, wants_requeue = 0, False, False
        while not select.select([guard], [], [], 0.2)[0]:
            for number in self._signals[seen:]:
                seen += 1
                if number == signal.SIGTERM:
                    guard.send_signal(number)
                elif job.global_rank == 0:
                    wants_requeue |= was_warned or not self._is_left_to_the_guard(job, number)
                    was_warned = True
            if wants_requeue:
                with suppress(OSError):  # the guard may not have made its folder yet
                    if folder.state.exists():
                        folder.requeue_request.touch()
                        wants_requeue = False

    def _is_left_to_the_guard(self, job: JobEnvironment, number: int) -> bool:
        """The guard knows better when to stop for the time limit. An earlier signal is a preemption."""
        ranks_got_it = number == self.settings.checkpoint_signal and not self._is_local
        due = _warning_seconds(job) + _WARNING_EARLY_BY.get(job.cluster, 0)
        return not ranks_got_it and self._time_left() <= due

    def _leave_if_requeued(self) -> None:
        if signal.SIGTERM in self._signals and self._scheduler.why_signalled().comes_back:
            self._leave()

    def _leave(self) -> None:
        sys.exit(LOCAL_REQUEUE_RETURN_CODE if self._is_local else EXIT_RUN_AGAIN)


def _leaders_summary(folder: RunFolder, own: Summary) -> Summary:
    """Task 0's guard keeps the records of all."""
    with suppress(ValueError):
        summary = folder.read_summary()
        if summary.outcome != "running":
            return summary
    return own


def _count_start(job: JobEnvironment) -> int:
    """How often the local executor has started this task before."""
    with (job.paths.folder / f"{job.job_id}_{job.global_rank}_starts").open("a+") as starts:
        starts.write(f"{os.getpid()}\n")
        starts.seek(0)
        return len(set(starts)) - 1


def _warning_seconds(job: JobEnvironment) -> int:
    if job.cluster == "local":
        return int(os.environ["SUBMITIT_LOCAL_SIGNAL_DELAY_S"])
    with suppress(OSError):
        if match := re.search(rb"(?m)^#SBATCH --signal=\S+@([0-9]+)", job.paths.submission_file.read_bytes()):
            return int(match[1])
    return _DEFAULT_WARNING.get(job.cluster, 0)


@contextmanager
def _restored(*numbers: signal.Signals) -> Iterator[None]:
    before = {number: signal.getsignal(number) for number in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler)
