"""Follows many growing files from one thread, by opening them afresh: on NFS, `stat` can be stale."""

import glob
import os
import stat
from collections.abc import Callable, Iterable, Iterator

_OVERLAP = 64
_CHUNK = 1 << 20
_CHUNKS_A_SWEEP = 1024


class Tail:
    """What the files held when it was created is an earlier attempt's, and is passed over."""

    def __init__(
        self, patterns: Iterable[str], exclude: Callable[[str, str], bool] = lambda *_: False
    ) -> None:
        self._exclude = exclude
        self._patterns = list(patterns)
        self._read: dict[str, tuple[int, bytes]] = {}  # the offset, and the bytes just before it
        self._pattern_of: dict[str, str] = {}
        self.discover()
        for path in self._pattern_of:
            self._fetch(path, skip=True)

    @property
    def has_files(self) -> bool:
        return bool(self._pattern_of)

    def discover(self) -> None:
        for pattern in self._patterns:
            for path in glob.iglob(pattern, recursive=True):
                if path not in self._pattern_of and not self._exclude(pattern, path):
                    self._pattern_of[path] = pattern

    def sweep(self) -> Iterator[tuple[str, str, bytes]]:
        """(pattern, path, new bytes) for each file, so that the caller can pause between any two."""
        for path, pattern in list(self._pattern_of.items()):
            for _ in range(_CHUNKS_A_SWEEP):
                yield pattern, path, (data := self._fetch(path))
                if len(data) < _CHUNK:
                    break

    def _fetch(self, path: str, *, skip: bool = False) -> bytes:
        try:
            fd = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        except OSError:
            return b""
        try:
            if path not in self._read:
                status = os.fstat(fd)
                if not stat.S_ISREG(status.st_mode):
                    return b""
                start = status.st_size if skip else 0
                self._read[path] = start, os.pread(fd, min(start, _OVERLAP), max(start - _OVERLAP, 0))
            offset, before = self._read[path]
            peek = os.pread(fd, len(before) + 1, offset - len(before))
            if skip or peek == before:
                return b""
            if not peek.startswith(before):  # truncated or replaced
                offset, before = 0, b""
            data = os.pread(fd, min(_CHUNK, max(os.fstat(fd).st_size - offset, 1)), offset)
            self._read[path] = offset + len(data), (before + data[-_OVERLAP:])[-_OVERLAP:]
        except OSError:
            return b""
        finally:
            os.close(fd)
        return data
