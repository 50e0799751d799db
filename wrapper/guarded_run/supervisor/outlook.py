"""What the guard would detect about a job and this machine, in words, for `check`."""

import os
import subprocess
import sys
import time
from pathlib import Path

from guarded_run.commands.checks.findings import Finding
from guarded_run.commands.checks.job_files import Request
from guarded_run.commands.command import Job, Reading
from guarded_run.commands.launch import LaunchHistory
from guarded_run.commands.layout import job_ranks
from guarded_run.commands.words import shown
from guarded_run.durations import format_duration
from guarded_run.probing import pyspy
from guarded_run.probing.job_environment import additions
from guarded_run.probing.machine import FILES
from guarded_run.schedulers.detect import detect
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.settings import Settings
from guarded_run.supervisor.preflight import check_earlier_checkpoints
from guarded_run.supervisor.relaunch import Relauncher

_PROBE_SECONDS = 10


class Outlook:
    def __init__(self, reading: Reading, request: Request, settings: Settings) -> None:
        self._reading, self._request, self._settings = reading, request, settings
        self._job = reading.main
        self._relauncher = _relauncher(self._job, settings)
        self._saved = self._relauncher.saved_work()

    def findings(self) -> list[Finding]:
        message = "part of the script could not be read, so mistakes there may be missed; try bash -n on it"
        unread = [] if self._reading.understood else [Finding("warning", message, "not-understood")]
        return check_earlier_checkpoints(self._saved) + unread

    def detected(self) -> dict[str, str]:
        scheduler, deadline = _scheduler(self._request, self._settings)
        return {
            "launcher": _launcher(self._job) if self._job else "none, or several",
            "framework": self._saved.trainer.profile.name if self._saved else "generic",
            "scheduler": scheduler,
            "deadline": shown(deadline),
            "stack_access": _stack_access(),
            "resumes": shown(self._resumes()),
        }

    def _resumes(self) -> str:
        guard = self._job.wrapper("guarded-run") if self._job else None
        if self._settings.resumable or (guard and guard.find("resumable")):
            return "yes, by --resumable"
        why_not = self._relauncher.why_not_resumable() if self._job else "no one command is the training job"
        if why_not or self._saved is None:
            return f"not known to resume: {why_not}. If it does, add --resumable"
        resuming = self._saved.resuming
        return "yes, by itself" if resuming.by_itself else f"yes, the guard adds {resuming.option}"


def _relauncher(job: Job | None, settings: Settings) -> Relauncher:
    words, context = job.guarded if job and job.guarded else ((), None)
    argv = ["env", "-C", context.cwd if context else "", *(word.text for word in words)]
    return Relauncher(argv, settings, LaunchHistory(), Path(), environ=context.variables if context else {})


def _launcher(job: Job) -> str:
    ranks = job_ranks(job, FILES)
    counts = {"nodes": ranks.nodes, "ranks on each": ranks.per_node, "ranks in all": ranks.total}
    layout = ", ".join(f"{name}: {count}" for name, count in counts.items() if count)
    return (" > ".join(call.name for call in job.launchers) or "none") + (f" ({layout})" if layout else "")


def _scheduler(request: Request, settings: Settings) -> tuple[str, str]:
    own = f"{format_duration(settings.walltime)}, by --walltime" if settings.walltime else None
    if request.scheduler:
        asked = f"{request.time_limit}, by the script" if request.time_limit else "the scheduler's default"
        return f"{request.scheduler}, by the script", own or asked
    scheduler = detect(os.environ)
    if scheduler.job_id is None:
        return "none", own or "none"
    try:
        deadline = scheduler.allocation().deadline
    except SchedulerError as error:
        return f"{scheduler.name}, job {scheduler.job_id}", own or f"unknown: {error}"
    left = f"in {format_duration(deadline - time.time())}" if deadline else "none"
    return f"{scheduler.name}, job {scheduler.job_id}", own or left


def _stack_access() -> str:
    """Tries it on a Python process that is started as a job would be."""
    argv = [sys.executable, "-P", "-c", "import sys; print(flush=True); sys.stdin.read()"]
    environ = {**os.environ, **additions(os.environ, Path())}
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environ) as child:
        assert child.stdout
        child.stdout.readline()
        threads = pyspy.dump(child.pid, _PROBE_SECONDS)
    return (
        f"no ({threads}); hangs take longer to tell" if isinstance(threads, str) else "yes, on this machine"
    )
