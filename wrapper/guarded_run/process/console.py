"""The guard's own stdout and stderr, which may be slow, blocked or closed without holding up the job."""

import contextlib
import os
import select
import tempfile
import threading
import time
from collections import deque
from typing import IO

from guarded_run.records.redaction import Redactor

_IN_MEMORY = 4 << 20
_ON_DISK = 1 << 30
_CHUNK = 1 << 20
_KEEPING_UP = 0.2  # seconds; a reader that takes a chunk this often is waited for
_STILL_READING = 5.0  # the same, when the only other way is to drop output


class Outlet:
    """A queue before one file descriptor: in memory, then in a temporary file, then dropped."""

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._changed = threading.Condition()
        self._chunks: deque[bytes] = deque()
        self._held = 0
        self._spill: IO[bytes] | None = None
        self._spill_start = self._spill_end = 0
        self._moved_at = time.monotonic()
        self.dropped = 0
        self.mid_line = False
        threading.Thread(target=self._write_forever, name=f"outlet-{fd}", daemon=True).start()

    def put(self, data: bytes) -> None:
        with self._changed:
            self.mid_line = not data.endswith(b"\n")
            if self._await_room(_KEEPING_UP) or not self._put_on_disk(data):
                if self._await_room(_STILL_READING):
                    self._chunks.append(data)
                    self._held += len(data)
                else:
                    self.dropped += len(data)
            self._changed.notify_all()

    def drain(self, timeout: float) -> bool:
        with self._changed:
            return self._changed.wait_for(lambda: not (self._held or self._spill_end), timeout)

    def _await_room(self, patience: float) -> bool:
        while self._held >= _IN_MEMORY or self._spill_end:
            left = self._moved_at + patience - time.monotonic()
            if left <= 0:
                return False
            self._changed.wait(left)
        return True

    def _put_on_disk(self, data: bytes) -> bool:
        with contextlib.suppress(OSError):
            self._spill = self._spill or tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
            if self._spill_end < _ON_DISK and os.pwrite(self._spill.fileno(), data, self._spill_end) == len(
                data
            ):
                self._spill_end += len(data)
                return True
        return False

    def _take(self) -> bytes:
        with self._changed:
            self._changed.wait_for(lambda: self._chunks or self._spill_end)
            self._moved_at = time.monotonic()
            if self._chunks or not self._spill:
                return self._chunks.popleft()
            data = os.pread(
                self._spill.fileno(), min(_CHUNK, self._spill_end - self._spill_start), self._spill_start
            )
            self._held += len(data)
            self._spill_start += len(data)
            if self._spill_start == self._spill_end:
                self._spill.truncate(0)
                self._spill_start = self._spill_end = 0
            return data

    def _write_forever(self) -> None:
        while True:
            data = self._take()
            self._write(memoryview(data))
            with self._changed:
                self._held -= len(data)
                self._changed.notify_all()

    def _write(self, data: memoryview) -> None:
        while data:
            try:
                data = data[os.write(self._fd, data) :]
            except BlockingIOError:
                select.select([], [self._fd], [])
            except OSError:  # closed, or a full disk: the job goes on, and so does the record
                return


class Console:
    def __init__(self, redactor: Redactor) -> None:
        self._redactor = redactor
        self.stdout = Outlet(1)
        # One pipe for both keeps their order where they lead to one place.
        self.merged = os.path.sameopenfile(1, 2)
        self.stderr = self.stdout if self.merged else Outlet(2)

    def say(self, text: str) -> None:
        lines = self._redactor.text(text).splitlines()
        message = "\n" * self.stderr.mid_line + "".join(f"guarded-run: {line}\n" for line in lines)
        self.stderr.put(message.encode(errors="replace"))

    @property
    def dropped(self) -> int:
        return sum(outlet.dropped for outlet in {self.stdout, self.stderr})

    def drain(self, timeout: float) -> bool:
        return self.stdout.drain(timeout) and self.stderr.drain(timeout)
