"""Carries the job's output to the console and to the monitor, in a thread that neither can stall."""

import contextlib
import fcntl
import os
import select
import threading
import time
from collections import deque

from guarded_run.process.bell import Bell
from guarded_run.process.console import Console

_PIPE_SIZE = 1 << 20
_CHUNK = 1 << 18
_BACKLOG = 4 << 20
_MONITOR_PATIENCE = 2.0  # a monitor that takes nothing for this long loses output; the job does not wait
_LAST_READ = 2.0  # bounds the last read, should a process that we cannot end keep writing


class Relay:
    """The job writes to `stdout` and `stderr`; `take` gives what it wrote, as (stream name, bytes)."""

    def __init__(self, console: Console) -> None:
        self._streams = {}
        self._write_ends = []
        for name, outlet in (("stdout", console.stdout), ("stderr", console.stderr))[
            : 1 if console.merged else 2
        ]:
            read_end, write_end = os.pipe()
            with contextlib.suppress(OSError):  # over the user's quota, the default size will do
                fcntl.fcntl(read_end, fcntl.F_SETPIPE_SZ, _PIPE_SIZE)
            self._streams[read_end] = name, outlet
            self._write_ends.append(write_end)
        self.stdout, self.stderr = self._write_ends[0], self._write_ends[-1]
        self._stop_read, self._stop_write = os.pipe()
        self._room = threading.Condition()
        self._backlog: deque[tuple[str, bytes]] = deque()
        self._held = 0
        self._is_read = True
        self._taken_at = time.monotonic()
        self.arrived = Bell()
        self._thread = threading.Thread(target=self._pump, name="relay", daemon=True)
        self._thread.start()

    def take(self) -> tuple[str, bytes] | None:
        """Neighbouring small writes come as one chunk."""
        with self._room:
            self._taken_at = time.monotonic()
            if not self._backlog:
                return None
            name, parts, size = self._backlog[0][0], [], 0
            while self._backlog and self._backlog[0][0] == name and size < _CHUNK:
                parts.append(self._backlog.popleft()[1])
                size += len(parts[-1])
            self._held -= size
            self._room.notify()
        return name, b"".join(parts)

    def discard(self) -> None:
        """Nobody will call `take`."""
        with self._room:
            self._is_read = False
            self._room.notify()

    def finish(self) -> None:
        """Blocks until what has been written is relayed. It does not wait for EOF, which may never come."""
        os.close(self._stop_write)
        self._thread.join()
        for fd in (*self._write_ends, *self._streams, self._stop_read):
            os.close(fd)

    def _pump(self) -> None:
        poller = select.poll()
        for fd in (*self._streams, self._stop_read):
            poller.register(fd, select.POLLIN)
        stop_at = float("inf")
        while time.monotonic() < stop_at:
            ready = {fd for fd, _ in poller.poll()}
            if ready == {self._stop_read}:
                return
            if self._stop_read in ready and stop_at == float("inf"):
                stop_at = time.monotonic() + _LAST_READ
            for fd, (name, outlet) in self._streams.items():
                if fd in ready:
                    data = os.read(fd, _PIPE_SIZE if stop_at < float("inf") else _CHUNK)
                    outlet.put(data)
                    if self._is_read:
                        self._offer(name, data)

    def _offer(self, name: str, data: bytes) -> None:
        with self._room:
            if not self._backlog:
                self._taken_at = time.monotonic()
                self.arrived.ring()
            while self._held >= _BACKLOG and self._is_read:
                if not self._room.wait(self._taken_at + _MONITOR_PATIENCE - time.monotonic()):
                    return
            self._backlog.append((name, data))
            self._held += len(data)
