"""Ends processes quickly, but never in the middle of a checkpoint. Everything here blocks."""

import contextlib
import re
import signal
import time
from collections.abc import Callable

import psutil

from guarded_run.process.grace import Grace
from guarded_run.process.tree import is_alive, send

Find = Callable[[], list[psutil.Process]]

_POLL = 0.02
_SAVING_BYTES_PER_SECOND = 200_000  # logs and telemetry stay far below
_SAVE_PAUSE = 2.0  # a save may rest this long between writes
_NEXT_FILE = 0.5  # and this long between files
_BUSY_CORES = 0.2
_KILL_WAIT = 30.0  # a process stuck in a driver may never go
_SAVE_NAMES = (
    ".pt",
    ".pth",
    ".ckpt",
    ".safetensors",
    ".distcp",
    ".npz",
    ".pkl",
    ".h5",
    ".tmp",
    ".part",
    ".bin",
)
_LOG_NAMES = re.compile(r"^/dev/|tfevents|\.(log|out|err|wandb)$")


class Activity:
    """Tells from one look to the next whether some processes are saving or computing."""

    def __init__(self, processes: list[psutil.Process]) -> None:
        self._looked_at = time.monotonic()
        self._counters = {process: _counters(process) for process in processes}
        written = {path for process in processes for path in _open_for_writing(process)}
        self._logs = {path for path in written if not path.endswith(_SAVE_NAMES)}
        self._offsets: dict[str, int] = {}
        self._has_file = False
        self.saved_at = self.computed_at = float("-inf")

    def look(self, processes: list[psutil.Process]) -> None:
        now = time.monotonic()
        before, self._counters = self._counters, {process: _counters(process) for process in processes}
        pairs = [(counters, before.get(process, counters)) for process, counters in self._counters.items()]
        files = {path: at for process in processes for path, at in _open_for_writing(process).items()}
        saves = {path: at for path, at in files.items() if path not in self._logs}
        elapsed = max(now - self._looked_at, 0.1)
        pouring = any(new[0] - old[0] > _SAVING_BYTES_PER_SECOND * elapsed for new, old in pairs)
        syncing = bool(saves) and any(_waits_for_disk(process) for process in processes)
        if (pouring and files) or syncing or saves.items() - self._offsets.items():
            self.saved_at = now
        if any(new[1] - old[1] > _BUSY_CORES * (now - self._looked_at) for new, old in pairs):
            self.computed_at = now
        self._looked_at, self._offsets, self._has_file = now, saves, bool(files)

    @property
    def saving(self) -> bool:
        return self._looked_at - self.saved_at < (_SAVE_PAUSE if self._has_file else _NEXT_FILE)


def _counters(process: psutil.Process) -> tuple[int, float]:
    try:
        return process.io_counters().write_chars, sum(process.cpu_times()[:2])
    except (psutil.Error, OSError):
        return 0, 0.0


def _open_for_writing(process: psutil.Process) -> dict[str, int]:
    try:
        files = process.open_files()
    except (psutil.Error, OSError):
        return {}
    return {
        file.path: file.position for file in files if file.mode != "r" and not _LOG_NAMES.search(file.path)
    }


def _waits_for_disk(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.Error):
        return process.status() == psutil.STATUS_DISK_SLEEP
    return False


def wait_while_active(find: Find, grace: Grace, activity: Activity | None = None) -> None:
    """Returns when the processes are gone or have used up their grace."""
    began = time.monotonic()
    activity = activity or Activity(find())
    while processes := find():
        activity.look(processes)
        now = time.monotonic()
        waited = now - began
        computing = waited < grace.computing and now - activity.computed_at < grace.idle
        if waited >= grace.saving or not (waited < grace.idle or computing or activity.saving):
            return
        time.sleep(min(_POLL + waited / 20, 0.25))


def await_saves(find: Find, grace: Grace) -> None:
    """Due before TERM: most ranks die of it at once, and would leave half a file."""
    if grace.saving:
        wait_while_active(find, Grace(idle=_POLL, computing=0, saving=min(grace.before, grace.saving / 2)))


def wind_down(first: list[psutil.Process], find: Find, grace: Grace) -> None:
    """Signals `first` and waits for them. A save under way, in any process of the job, ends before that."""
    began = time.monotonic()
    if not first:
        return
    await_saves(find, grace)
    activity = Activity(first)
    send(first, grace.signal, signal.SIGCONT)
    left = grace.saving - (time.monotonic() - began)
    remaining = Grace(idle=grace.idle, computing=grace.computing, saving=left)
    wait_while_active(lambda: [process for process in first if is_alive(process)], remaining, activity)


def kill_all(find: Find) -> bool:
    """Whether they are all gone."""
    give_up_at = time.monotonic() + _KILL_WAIT
    while processes := find():
        if time.monotonic() > give_up_at:
            return False
        send(processes, signal.SIGKILL)
        time.sleep(_POLL / 2)
    return True
