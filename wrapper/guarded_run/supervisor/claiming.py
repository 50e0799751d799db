"""Finds a run's folder, locks it, and loads the history that a requeued run continues."""

import contextlib
import errno
import itertools
import os
import time
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from guarded_run.cluster.roles import Role
from guarded_run.errors import EXIT_RUN_AGAIN, UsageError
from guarded_run.locations import RUNS_FOLDER, user_state_dir
from guarded_run.planning.resuming import nothing_to_gain
from guarded_run.records.folder import RunFolder
from guarded_run.records.lock import FolderLock
from guarded_run.records.state import RunState
from guarded_run.schedulers.protocol import Scheduler
from guarded_run.summary import Summary


class Claim(NamedTuple):
    folder: RunFolder
    lock: FolderLock | None = None  # None on a full disk
    summary: Summary | None = None  # of the run that goes on
    state: RunState | None = None
    already_done: bool = False  # this step of a requeued job script has succeeded, and must not run again


def folder_path(run_dir: str | None, scheduler: Scheduler, role: Role, command: Sequence[str]) -> Path:
    """A job that was submitted to continue a run has a new id, but keeps that run's folder."""
    if continued := os.environ.get("GUARDED_RUN_CONTINUES"):
        summary, state = _history(RunFolder(Path(continued)))
        if summary and state and bool(run_dir) == bool(state.settings.run_dir):
            if not run_dir and role.guards == 1 and not role.has_neighbours:
                return Path(state.series or continued)
            if _is_unfinished(summary) and _same_program(state.command, command):
                return Path(continued)
    if run_dir:
        return Path(os.path.expanduser(run_dir), role.run_suffix.strip("-.") * role.has_neighbours).absolute()
    name = scheduler.run_id() or f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(2).hex()}"
    return Path(RUNS_FOLDER, name + role.run_suffix).absolute()


def claim(path: Path, command: Sequence[str], scheduler: Scheduler, *, exactly: bool) -> Claim:
    """Unless `exactly`, each guarded command of one job script gets a folder of its own beside `path`."""
    try:
        if not exactly:
            return _claim_in_series(path, command, scheduler)
        return _open(RunFolder(path), command, scheduler)
    except BlockingIOError:
        raise UsageError(f"{path} is in use by another guard; choose another --run-dir") from None
    except OSError as error:
        if error.errno in (errno.ENOSPC, errno.EDQUOT):
            return Claim(RunFolder(path))
        raise UsageError(
            f"cannot write the run folder {path}: {error.strerror}; choose another --run-dir"
        ) from None


def _claim_in_series(path: Path, command: Sequence[str], scheduler: Scheduler) -> Claim:
    series = (RunFolder(path.with_name(f"{path.name}-{n}") if n > 1 else path) for n in itertools.count(1))
    ran_before = False
    for folder in series:
        summary, state = _history(folder)
        if summary and state and not _goes_on(summary, state, scheduler):
            if state.command == list(command):
                ran_before = True
                is_rerun = (scheduler.job_id, scheduler.restarts) != (state.job_id, state.job_restarts)
                if is_rerun and _has_results(summary, state):
                    return _open(folder, command, scheduler, is_rerun=True)
            continue
        if (
            state
            and state.command != list(command)
            and (ran_before or not _same_program(state.command, command))
        ):
            continue
        with contextlib.suppress(BlockingIOError):
            return _open(folder, command, scheduler)
    raise AssertionError


def _open(
    folder: RunFolder, command: Sequence[str], scheduler: Scheduler, *, is_rerun: bool = False
) -> Claim:
    folder.path.mkdir(mode=0o700, parents=True, exist_ok=True)
    is_ours = folder.lock.exists() or folder.state.exists()
    if not is_ours and any(path.exists() for path in _records(folder)):
        raise UsageError(
            f"{folder.path} holds files that a run's records would replace; choose another --run-dir"
        )
    if not any(folder.path.iterdir()):
        folder.path.chmod(0o700)
        with contextlib.suppress(OSError):  # on a full disk the lock must still mark the folder as ours
            (folder.path / ".gitignore").write_text("*\n")
    summary, state = _history(folder)
    is_rerun |= is_later_start(state, scheduler)
    lock = FolderLock(folder, take_over=is_rerun)
    _list_for_status(folder.path)
    if is_rerun and summary and state and state.command == list(command) and _has_results(summary, state):
        is_done = nothing_to_gain(summary.attempts, state.settings.resumable, time.time())
        return Claim(folder, lock, summary, state, already_done=is_done)
    if (
        summary
        and _goes_on(summary, state, scheduler)
        and (not state or _same_program(state.command, command))
    ):
        return Claim(folder, lock, summary, state)
    _set_aside(folder)
    return Claim(folder, lock)


def _history(folder: RunFolder) -> tuple[Summary | None, RunState | None]:
    try:
        return folder.read_summary(), RunState.load(folder)
    except UsageError:
        return None, None


def is_later_start(state: RunState | None, scheduler: Scheduler) -> bool:
    return state is not None and state.job_id == scheduler.job_id and scheduler.restarts > state.job_restarts


def _has_results(summary: Summary, state: RunState) -> bool:
    """It succeeded after steps or a long run. Anything else, such as staging data, starts afresh."""
    return summary.outcome == "succeeded" and (
        any(attempt.last_step for attempt in summary.attempts)
        or nothing_to_gain(summary.attempts, state.settings.resumable, time.time())
    )


def _goes_on(summary: Summary, state: RunState | None, scheduler: Scheduler) -> bool:
    """A job that was requeued by hand keeps its history, and with it the way back to its checkpoint."""
    return _is_unfinished(summary) or (summary.outcome != "succeeded" and is_later_start(state, scheduler))


def _is_unfinished(summary: Summary) -> bool:
    return summary.outcome in ("running", "requeued") or (
        summary.outcome == "stopped" and summary.exit_code in (None, EXIT_RUN_AGAIN)
    )


def _same_program(one: Sequence[str], other: Sequence[str]) -> bool:
    """Addresses, ports and time stamps in a command change with each allocation; its scripts do not."""

    def program(argv: Sequence[str]) -> list[str]:
        words = " ".join(argv).split() or [""]
        return [
            os.path.basename(word) for word in (words[0], *(w for w in words if w.endswith((".py", ".sh"))))
        ]

    return program(one) == program(other)


def _records(folder: RunFolder) -> list[Path]:
    named = (folder.summary_json, folder.summary_md, folder.events, folder.state)
    return [*named, *folder.path.glob("attempt-[0-9]*")]


def _set_aside(folder: RunFolder) -> None:
    """A finished or damaged run's records move to a run folder within."""
    if records := [path for path in _records(folder) if path.exists()]:
        names = (folder.path / f"earlier-{number}" for number in itertools.count(1))
        earlier = next(name for name in names if not name.exists())
        earlier.mkdir(mode=0o700)
        for path in records:
            path.rename(earlier / path.name)


def _list_for_status(path: Path) -> None:
    with contextlib.suppress(OSError):
        links = user_state_dir() / "runs"
        if links.is_absolute():
            links.mkdir(mode=0o700, parents=True, exist_ok=True)
            (links / f"{path.name}-{zlib.crc32(bytes(path)):08x}").symlink_to(path)
