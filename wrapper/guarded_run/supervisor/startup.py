"""Sets a guard up in this process, and sees it out."""

import contextlib
import os
import signal
import time
from collections.abc import Sequence
from pathlib import Path

import anyio
from msgspec.structs import replace

from guarded_run.causes import Cause
from guarded_run.cluster.roles import dismiss_followers, other_nodes, role
from guarded_run.commands.launch import LaunchHistory
from guarded_run.commands.outputs import describe
from guarded_run.errors import EXIT_GAVE_UP
from guarded_run.probing.machine import FILES
from guarded_run.process.console import Console
from guarded_run.process.signals import Signals
from guarded_run.reading.rules import Rulebook
from guarded_run.records.liveness import this_guard
from guarded_run.records.recorder import Recorder
from guarded_run.records.redaction import Redactor
from guarded_run.records.state import RunState
from guarded_run.schedulers import mailbox
from guarded_run.schedulers.detect import detect
from guarded_run.schedulers.protocol import Scheduler, SchedulerError
from guarded_run.settings import Settings
from guarded_run.summary import Attempt, Summary
from guarded_run.supervisor import claiming
from guarded_run.supervisor.announcer import Announcer
from guarded_run.supervisor.deadline import Deadline
from guarded_run.supervisor.guard import Supervisor
from guarded_run.supervisor.interruptions import Interruptions
from guarded_run.supervisor.relaunch import Relauncher
from guarded_run.supervisor.run import Run

_NOTIFICATIONS = 10.0
_LAST_OUTPUT = 2.0  # how long a guard that was told to end waits for a blocked stdout


def take_over_process() -> Signals:
    """Call it first, from the main thread."""
    for fd in range(3):
        try:
            os.fstat(fd)
        except OSError:  # closed: the next file that we open must not take its place
            os.set_inheritable(os.open(os.devnull, os.O_RDWR), True)
    return Signals()


def guard(command: Sequence[str], settings: Settings, signals: Signals) -> Summary:
    """Gives the redacted summary. Bad input raises UsageError before the job starts."""
    redactor = Redactor(command, os.environ, settings.notify)
    console = Console(redactor)
    scheduler = detect(os.environ)
    summary = anyio.run(_guard, list(command), settings, signals, console, redactor, scheduler)
    endings = signals.endings
    give_up_at = (
        time.monotonic() + _LAST_OUTPUT if endings and summary.outcome != "succeeded" else float("inf")
    )
    while not console.drain(0.1) and signals.endings == endings and time.monotonic() < give_up_at:
        pass
    if summary.run_dir:
        scheduler.leave(Path(summary.run_dir))
    return summary


def exit_as(exit_code: int, signals: Signals) -> int:
    """A shell leaves its loop only if the program died of the Ctrl-C."""
    if exit_code == 128 + signal.SIGINT and signals.endings:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        signal.pthread_sigmask(signal.SIG_UNBLOCK, {signal.SIGINT})
        signal.raise_signal(signal.SIGINT)
    return exit_code


async def _guard(
    command: list[str],
    settings: Settings,
    signals: Signals,
    console: Console,
    redactor: Redactor,
    scheduler: Scheduler,
) -> Summary:
    rulebook = Rulebook.load(settings.rules, settings.progress)
    notifier = None
    if settings.notify or settings.notify_command:
        from guarded_run.records.notifications import Notifier

        notifier = Notifier(settings, redactor, console.say)
    described = describe(command, os.environ, FILES)
    part = role(os.environ, described)
    path = claiming.folder_path(settings.run_dir, scheduler, part, command)
    if part.index:
        from guarded_run.supervisor.follower import follow

        return _bare_summary(await follow(command, settings, part, path, console, signals))
    Relauncher(command, settings, LaunchHistory(), path)  # refuses bad profiles before a folder is made

    deadline = Deadline(scheduler, settings)
    await deadline.refresh()
    if deadline.allocation.leave_with is not None:
        await dismiss_followers(part, path, deadline.allocation.leave_with)
        return Summary(outcome="requeued", exit_code=deadline.allocation.leave_with)
    claim = claiming.claim(path, command, scheduler, exactly=bool(settings.run_dir) or part.guards > 1)
    if claim.already_done and claim.summary:
        console.say(
            f"this command succeeded before the requeue, and is not run again; see {claim.folder.path}"
        )
        await dismiss_followers(part, path, 0)
        return claim.summary

    recorder = _open_records(claim, command, settings, scheduler, redactor)
    recorder.state.series = str(path)
    announcer = Announcer(console, recorder, notifier)
    run = Run(
        settings=settings,
        described=described,
        rulebook=rulebook,
        relauncher=Relauncher(
            command, settings, recorder.state.history, claim.folder.path, guards=part.guards
        ),
        scheduler=scheduler,
        deadline=deadline,
        interruptions=Interruptions(signals, scheduler),
        others=other_nodes(
            part, scheduler, deadline.allocation, described, claim.folder.path, announcer.note
        ),
        role=part,
        console=console,
        recorder=recorder,
        announcer=announcer,
        lock=claim.lock,
    )
    if deadline.allocation.cancelled:
        recorder.summary.outcome, recorder.summary.exit_code = "cancelled", 128 + signal.SIGTERM
        recorder.publish()
    else:
        await _supervise(run)
    return recorder.redacted()


def _bare_summary(exit_code: int) -> Summary:
    return Summary(outcome="failed" if exit_code else "succeeded", exit_code=exit_code)


def _open_records(
    claim: claiming.Claim, command: list[str], settings: Settings, scheduler: Scheduler, redactor: Redactor
) -> Recorder:
    summary = claim.summary or Summary()
    summary.outcome, summary.exit_code, summary.verdict = "running", None, None
    summary.run_id, summary.run_dir, summary.scheduler = (
        claim.folder.path.name,
        str(claim.folder.path),
        scheduler.name,
    )
    lost_host, summary.guard = summary.guard.host if summary.guard else None, this_guard()
    if summary.attempts and (last := summary.attempts[-1]).action is None:
        if last.ended_by is None:
            _explain_loss(last, lost_host, scheduler, claiming.is_later_start(claim.state, scheduler))
        last.action, last.ended_at = "requeue", last.ended_at or summary.updated_at
    state = replace(
        claim.state or RunState(command=command),
        command=command,
        cwd=os.getcwd(),
        settings=replace(settings, notify=()),
        job_id=scheduler.job_id,
        job_restarts=scheduler.restarts,
        requeue_refused=False,
    )
    return Recorder(claim.folder, summary, state, redactor)


def _explain_loss(attempt: Attempt, host: str | None, scheduler: Scheduler, was_requeued: bool) -> None:
    attempt.ended_by, attempt.cause, attempt.headline = "lost", Cause.UNKNOWN, "its guard left no last word"
    if was_requeued:
        attempt.cause, attempt.headline = Cause.PREEMPTED, "the scheduler requeued it without a warning"
    with contextlib.suppress(SchedulerError, OSError):
        if host and scheduler.has_failed(host):
            from guarded_run.schedulers.bad_nodes import BadNodes, cluster_name

            attempt.cause, attempt.host, attempt.headline = (
                Cause.NODE_FAILURE,
                host,
                "its guard's node failed",
            )
            BadNodes(cluster_name(os.environ)).remember(host, f"{attempt.cause}: {attempt.headline}")


async def _supervise(run: Run) -> None:
    folder, summary = run.recorder.folder.path, run.recorder.summary
    summary.deadline = run.deadline.epoch
    with run.announcer.contained("checking the launch"):
        if not run.role.has_neighbours:  # the daemon would resubmit them all for one
            mailbox.announce(os.environ, folder)
        for note in (*run.scheduler.arrive(folder), *run.relauncher.warnings()):
            run.announcer.note(note)
    run.announcer.service.ready()
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(run.interruptions.listen)
        tasks.start_soon(run.deadline.follow)
        await Supervisor(run).supervise()
        tasks.cancel_scope.cancel()
    if run.others:
        await run.others.close(EXIT_GAVE_UP if summary.exit_code is None else summary.exit_code)
    run.announcer.close(_NOTIFICATIONS)
