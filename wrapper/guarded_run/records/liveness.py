"""Tells a running guard from a lost one, on its own host or from another."""

import os
import socket

import psutil

from guarded_run.summary import HEARTBEAT, Guard, Summary

# Four missed heartbeats, and the minute for which an NFS client may show an old file.
LOST_AFTER = 4 * HEARTBEAT + 60
_START_TIME_SLACK = 5.0  # a process's start time moves when the clock is set


def this_guard() -> Guard:
    return Guard(socket.gethostname(), os.getpid(), psutil.Process().create_time())


def guard_lives(summary: Summary, now: float) -> bool:
    guard = summary.guard
    if guard is None or guard.host != socket.gethostname():
        return now - summary.updated_at < LOST_AFTER
    try:
        process = psutil.Process(guard.pid)
        is_same = abs(process.create_time() - guard.started_at) < _START_TIME_SLACK
        return is_same and process.status() != psutil.STATUS_ZOMBIE
    except (psutil.Error, ValueError, OverflowError):
        return False
