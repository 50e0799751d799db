"""A following guard's copy of its job's output, for the deciding guard to read. It stays small."""

import contextlib
import os
import time
from collections import deque
from pathlib import Path

from guarded_run.cluster.exchange import Pace
from guarded_run.records.files import open_for_append

_ALL_SPOOLS = 512 << 20
_LARGEST = 8 << 20


class Spool:
    """One thread may `add` while another one calls `flush`."""

    def __init__(self, guards: int) -> None:
        self._limit = min(_LARGEST, _ALL_SPOOLS // guards)
        self._reading_time = 1 + Pace(guards).round_trip
        self._waiting: deque[bytes] = deque()
        self._added = self._dropped = self._taken = 0
        self._size = 0
        self._written_at = 0.0

    def add(self, data: bytes) -> None:
        """In a flood the newest output is kept: it has the last step and the error."""
        self._waiting.append(data)
        self._added += len(data)
        with contextlib.suppress(IndexError):
            while self._added - self._dropped - self._taken > self._limit and len(self._waiting) > 1:
                self._dropped += len(self._waiting.popleft())

    def discard(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                self._dropped += len(self._waiting.popleft())

    def flush(self, path: Path, *, last_words: bool = False) -> None:
        """A full file is emptied, once the reader has had time for it."""
        empty_it = self._size >= self._limit and time.monotonic() - self._written_at >= self._reading_time
        has_room = self._size < self._limit * (2 if last_words else 1)
        if not (self._waiting and (empty_it or has_room)):
            return
        # Closing the file is what shows the new bytes to other NFS clients.
        with contextlib.suppress(OSError, IndexError), open(open_for_append(path), "wb") as file:
            if empty_it:
                os.ftruncate(file.fileno(), 0)
                self._size = 0
            self._written_at = time.monotonic()
            for _ in range(len(self._waiting)):
                data = self._waiting.popleft()
                self._taken += len(data)
                self._size += file.write(data)
