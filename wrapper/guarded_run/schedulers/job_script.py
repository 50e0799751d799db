"""Passes the job script's TERM on to the guard, and keeps the script alive until the guard has finished.

With cgroups, as on most clusters, Slurm sends TERM only to the script. Its shell dies of that at once, and
Slurm then kills all that it started, so neither the guard nor the ranks would get their KillWait.

A traced process stops when a signal arrives, and takes it when its tracer lets it or exits. That is all that
tracing is used for: nothing in the shell is read or changed.
"""

import ctypes
import os
import signal
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue

import psutil

_CONT, _SEIZE, _LISTEN = 7, 0x4206, 0x4208
_ALL_CHILDREN = 0x40000000  # __WALL


def keep_alive(pid: int, job_is_ending: Callable[[], bool]) -> bool:
    """False if the script `pid` may die before us: a system can forbid the tracing of a parent."""
    if pid == os.getpid():
        return True
    with suppress(psutil.Error):
        if pid in (parent.pid for parent in psutil.Process().parents()):
            seized: SimpleQueue[bool] = SimpleQueue()
            # The tracer is this thread, and its end lets the script go.
            threading.Thread(target=_trace, args=(pid, seized, job_is_ending), daemon=True).start()
            return seized.get()
    return False


def _trace(pid: int, seized: "SimpleQueue[bool]", job_is_ending: Callable[[], bool]) -> None:
    ptrace = ctypes.CDLL(None).ptrace
    ptrace.argtypes = [ctypes.c_long] * 4
    seized.put(ptrace(_SEIZE, pid, 0, 0) == 0)
    # WNOWAIT leaves the signal pending, so it is delivered however this process ends.
    flags = os.WEXITED | os.WSTOPPED | os.WNOWAIT | _ALL_CHILDREN
    with suppress(OSError):
        while (stop := os.waitid(os.P_PID, pid, flags)) and stop.si_code == os.CLD_TRAPPED:
            is_job_control, number = divmod(stop.si_status, 256)
            if is_job_control:  # a suspension has begun, or with SIGTRAP has ended
                ptrace(_CONT if number == signal.SIGTRAP else _LISTEN, pid, 0, 0)
                continue
            if number == signal.SIGTERM:
                _on_term(pid, job_is_ending)
            ptrace(_CONT, pid, 0, number)


def _on_term(pid: int, job_is_ending: Callable[[], bool]) -> None:
    """Does not return if the script would die."""
    status = dict(line.split(b":", 1) for line in Path(f"/proc/{pid}/status").read_bytes().splitlines())
    handled = int(status[b"SigCgt"], 16) | int(status[b"SigIgn"], 16)
    handles_term, handles_all = (handled >> (number - 1) & 1 for number in (signal.SIGTERM, signal.SIGVTALRM))
    # A script's own trap may be for a warning (--signal=B:TERM), which is none of the guard's business.
    if not handles_term or job_is_ending():
        os.kill(os.getpid(), signal.SIGTERM)
        # bash with an EXIT trap catches every fatal signal, but only in order to run that trap and die.
        if not handles_term or handles_all:
            threading.Event().wait()
