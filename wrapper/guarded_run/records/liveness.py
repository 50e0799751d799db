"""Tells a running guard from a lost one, on its own host or from another."""

import os
from contextlib import suppress
from functools import cache
from pathlib import Path

from guarded_run.summary import HEARTBEAT, Guard, Summary

# Four missed heartbeats, and the minute for which an NFS client may show an old file.
LOST_AFTER = 4 * HEARTBEAT + 60


def this_guard() -> Guard:
    return Guard(os.uname().nodename, os.getpid(), _start_of(os.getpid()) or 0.0, _pid_space())


def guard_lives(summary: Summary, now: float) -> bool:
    guard = summary.guard
    if guard and guard.pid_space and guard.pid_space == _pid_space() and not _is_hidden(guard.pid):
        return _start_of(guard.pid) == guard.started_at
    return now - summary.updated_at < LOST_AFTER


@cache
def _pid_space() -> str:
    """Equal where a pid means the same process: one boot of one machine, in one container."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{boot}/{os.stat('/proc/self/ns/pid').st_ino}"
    return ""


def _start_of(pid: int) -> float | None:
    """Seconds after boot, which setting the clock does not move. None once the process has ended."""
    with suppress(OSError):
        state, *fields = Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()
        if state != b"Z":
            return int(fields[18]) / os.sysconf("SC_CLK_TCK")
    return None


def _is_hidden(pid: int) -> bool:
    """Some sites keep other users' processes out of /proc."""
    try:
        os.kill(pid, 0)
    except PermissionError:
        return _start_of(pid) is None
    except (ProcessLookupError, OverflowError):
        pass
    return False
