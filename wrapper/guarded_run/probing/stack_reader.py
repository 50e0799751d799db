"""Keeps the ranks' stacks current, reading again only those that can have changed."""

import os
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from guarded_run.probing import pyspy
from guarded_run.probing.processes import Process
from guarded_run.probing.pyspy import Frame, PythonThread

_SECONDS = 5.0  # for all ranks together; those left over come first next time
_READERS = 8


class _Stacks(NamedTuple):
    threads: Sequence[PythonThread] = ()
    why_not: str = ""
    movement: object = None  # as long as this stays the same, so do the stacks


class StackReader:
    def __init__(self) -> None:
        self._stacks: dict[int, _Stacks] = {}
        self._has_succeeded = False

    def refresh(self, processes: Sequence[Process]) -> None:
        deadline = time.monotonic() + _SECONDS
        ordered = sorted(processes, key=lambda process: bool(self.threads(process.pid)))
        with ThreadPoolExecutor(min(_READERS, 1 + len(os.sched_getaffinity(0)))) as pool:
            stacks = list(pool.map(lambda process: self._read(process, deadline), ordered))
        self._stacks = {process.pid: found for process, found in zip(ordered, stacks, strict=True)}
        self._has_succeeded |= any(found.threads for found in stacks)

    def _read(self, process: Process, deadline: float) -> _Stacks:
        if not process.is_python:
            return _Stacks(why_not="it is not a Python process")
        known = self._stacks.get(process.pid, _Stacks())
        if _movement(process, known.threads) == known.movement and process.state != "R":
            return known
        if (left := deadline - time.monotonic()) <= 0:
            return _Stacks(why_not="there was no time to read its stack")
        found = pyspy.dump(process.pid, max(left, 1))
        if isinstance(found, str):
            return _Stacks(why_not=found)
        return _Stacks(found, movement=_movement(process, found) if process.wakes else None)

    def expire(self, pid: int) -> None:
        self._stacks[pid] = self._stacks[pid]._replace(movement=None)

    def threads(self, pid: int) -> Sequence[PythonThread]:
        return self._stacks[pid].threads if pid in self._stacks else ()

    def main(self, pid: int) -> Sequence[Frame]:
        return threads[0].frames if (threads := self.threads(pid)) else ()

    def why_not(self, process: Process) -> str:
        why = self._stacks[process.pid].why_not
        # An interpreter that has shut down leaves none to find, and MPI_Finalize runs after that.
        if why == pyspy.NO_INTERPRETER and (self._has_succeeded or process.uses_mpi):
            return ""
        return why


def python_tids(threads: Sequence[PythonThread]) -> set[int]:
    return {thread.os_thread_id for thread in threads if thread.os_thread_id}


def _movement(process: Process, threads: Sequence[PythonThread]) -> object:
    tids = python_tids(threads)
    return process.started, process.wakes, [each.seconds for each in process.threads if each.tid in tids]
