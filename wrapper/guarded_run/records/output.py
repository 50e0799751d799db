"""Copies of an attempt's output, capped so that they cannot fill the checkpoints' quota."""

import contextlib
import os
import time
from collections import defaultdict, deque
from collections.abc import Hashable
from pathlib import Path

from guarded_run.reading.origins import Layout, RankSplitter
from guarded_run.records.files import open_for_append
from guarded_run.records.folder import RunFolder

_PART = 16 << 20
_RANK_PARTS = 16 << 20  # shared by all ranks
_SMALLEST_PART = 16 << 10
_MOST_RANKS = 1024  # file counts have quotas too
_UNSORTED = 8 << 20  # in a flood, older output than this gets no per-rank copy
_SORTING_SHARE = 0.05  # of a core


class CappedFile:
    """Keeps the first part and the two newest. What the disk refuses is dropped."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._number = self._size = 0

    def _part(self, number: int) -> Path:
        return self._path.with_name(f"{self._path.name}.{number}") if number else self._path

    def write(self, data: bytes, part_size: int) -> None:
        with contextlib.suppress(OSError):
            while len(data) > (room := max(part_size - self._size, 0)):
                cut = data.rfind(b"\n", 0, room) + 1 or room
                self._append(data[:cut])
                data = data[cut:]
                self._number, self._size = self._number + 1, 0
                if self._number > 2:
                    self._part(self._number - 2).unlink(missing_ok=True)
            self._append(data)

    def _append(self, data: bytes) -> None:
        fd = open_for_append(self._part(self._number))
        try:
            self._size += os.write(fd, data)
        finally:
            os.close(fd)


class OutputCopies:
    def __init__(self, folder: RunFolder, attempt: int, layout: Layout) -> None:
        self._folder, self._attempt = folder, attempt
        with contextlib.suppress(OSError):
            folder.attempt(attempt).mkdir(mode=0o700, exist_ok=True)
        self._whole = CappedFile(folder.output(attempt))
        self._whole.write(b"", _PART)
        self._layout, self._splitter = layout, RankSplitter(layout)
        self._unsorted: deque[tuple[Hashable, bytes]] = deque()
        self._held, self._sort_at = 0, 0.0
        self._ranks: dict[int, CappedFile] = {}

    def write(self, source: Hashable, data: bytes, rank: int | None = None, *, echoed: bool = False) -> None:
        """`rank`: whose the whole source is, if that is known. `echoed`: the console has it too."""
        if not echoed:
            self._whole.write(data, _PART)
        if rank is not None:
            self._write_for(rank, data)
            return
        self._unsorted.append((source, data))
        self._held += len(data)
        self.sort()
        while self._held > _UNSORTED:
            self._held -= len(self._unsorted.popleft()[1])
            self._splitter = RankSplitter(self._layout)

    def sort(self, *, at_once: bool = False) -> None:
        """Makes the per-rank copies of shared streams. That takes Python for each line, so it is paced."""
        if not self._unsorted or (time.monotonic() < self._sort_at and not at_once):
            return
        began, parts = time.thread_time(), defaultdict(list)
        while self._unsorted:
            for rank, lines in self._splitter.split(*self._unsorted.popleft()).items():
                parts[rank].append(lines)
        for rank, pieces in parts.items():
            self._write_for(rank, b"".join(pieces))
        self._held, self._sort_at = 0, time.monotonic() + (time.thread_time() - began) / _SORTING_SHARE

    def _write_for(self, rank: int, lines: bytes) -> None:
        if rank not in self._ranks and len(self._ranks) < _MOST_RANKS:
            self._ranks[rank] = CappedFile(self._folder.output(self._attempt, rank))
        if rank in self._ranks:
            self._ranks[rank].write(lines, max(_RANK_PARTS // len(self._ranks), _SMALLEST_PART))
