"""Finds run folders, and tells a running guard from a lost one."""

import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from msgspec import Struct

from guarded_run.errors import UsageError
from guarded_run.locations import RUNS_FOLDER, user_state_dir
from guarded_run.records.folder import RunFolder
from guarded_run.records.liveness import guard_lives
from guarded_run.summary import Attempt, Outcome, Summary

_LATEST_TIME = 1e11  # the year 5138

State = Outcome | Literal["lost"]


class Run(Struct, frozen=True):
    """A run as seen at the time `now`."""

    folder: RunFolder
    summary: Summary
    state: State
    now: float

    @property
    def name(self) -> str:
        return self.folder.path.resolve().name

    @property
    def attempt(self) -> Attempt:
        """The newest one, or a blank before the first."""
        return self.summary.attempts[-1] if self.summary.attempts else Attempt(number=0, command=[])

    @property
    def silent_for(self) -> float:
        return max(self.now - self.summary.updated_at, 0)

    def end_of(self, attempt: Attempt) -> float:
        """When the attempt ended, or was last known to run."""
        if attempt.ended_at is not None:
            return attempt.ended_at
        if attempt is self.attempt:
            return max(self.summary.updated_at, attempt.started_at)
        return attempt.last_step_at or attempt.started_at


class Damaged(Struct, frozen=True):
    path: Path
    problem: str


def read_run(path: Path, now: float) -> Run:
    folder = RunFolder(path)
    summary = _read_summary(folder)
    if summary.outcome != "running" or guard_lives(summary, now):
        return Run(folder, summary, summary.outcome, now)
    summary = _read_summary(folder)  # it may have finished between the two looks
    is_lost = summary.outcome == "running" and not guard_lives(summary, now)
    return Run(folder, summary, "lost" if is_lost else summary.outcome, now)


def _read_summary(folder: RunFolder) -> Summary:
    """Refuses numbers that no guard wrote, so that the views can do plain arithmetic."""
    try:
        summary = folder.read_summary()
    except UsageError:  # on NFS, a read fails if the guard replaces the file meanwhile
        summary = folder.read_summary()
    times: list[float | None] = [summary.updated_at, summary.deadline]
    counts: list[int | None] = []
    for past in summary.attempts:
        times += past.started_at, past.first_step_at, past.last_step_at, past.ended_at
        counts += past.first_step, past.last_step, past.total_steps, past.world_size
    if any(at and not 0 < at < _LATEST_TIME for at in times) or any(n and abs(n) > 1e100 for n in counts):
        raise UsageError(f"{folder.summary_json} is damaged: a time or a count is out of range")
    return summary


def is_run_folder(path: Path) -> bool:
    return os.path.lexists(RunFolder(path).summary_json)


def locate(word: str) -> Path:
    """The folder that a user means: a path, a file in a run folder, or the name of a listed run."""
    path = Path(word)
    if os.path.isdir(path):
        return path
    if os.path.isfile(path) and is_run_folder(path.parent):
        return path.parent
    for candidate in _known_folders():
        if candidate.name == word:
            return candidate
    raise UsageError(f"{word} is neither a run folder nor a run's name; 'guarded-run status' lists the runs")


def list_runs(under: Path | None, now: float) -> tuple[list[Run], list[Damaged]]:
    """Live runs first, then the newest. Without `under`: those here, and those that this user started."""
    runs, damaged = [], []
    for path in _known_folders() if under is None else _folders_in(under, under / RUNS_FOLDER):
        try:
            runs.append(read_run(path, now))
        except UsageError as error:
            damaged.append(Damaged(path, str(error)))
    runs.sort(key=_recency, reverse=True)
    return runs, damaged


def _recency(run: Run) -> tuple[bool, float]:
    if run.state == "running":  # by its start, or rows would swap at each heartbeat
        return True, run.summary.attempts[0].started_at if run.summary.attempts else run.now
    return False, run.summary.updated_at


def choose_folder(word: str | None) -> RunFolder:
    """The named run, else the newest one in this directory, else the user's newest."""
    if word is not None:
        return RunFolder(locate(word))
    runs = list_runs(Path(), time.time())[0] or list_runs(None, time.time())[0]
    if not runs:
        raise UsageError(f"there are no runs in ./{RUNS_FOLDER}; name a run folder")
    return runs[0].folder


def choose_run(word: str | None) -> Run:
    return read_run(choose_folder(word).path, time.time())


def _known_folders() -> Iterator[Path]:
    return _folders_in(Path(RUNS_FOLDER), user_state_dir() / "runs")


def _folders_in(*parents: Path) -> Iterator[Path]:
    seen = set()
    for parent in parents:
        try:
            entries = sorted(os.scandir(parent), key=lambda entry: entry.name)
        except OSError:
            continue
        for entry in entries:
            try:
                found = os.stat(os.path.join(entry.path, "summary.json")) and entry.stat()
            except OSError:  # not a run, someone else's, or just being made
                continue
            if (identity := (found.st_dev, found.st_ino)) not in seen:
                seen.add(identity)
                yield Path(entry.path).resolve() if entry.is_symlink() else Path(entry.path)
