"""Chunks of any size to blocks of whole lines, without colour codes."""

import re
from collections.abc import Iterator
from functools import cache

BLOCK = 256 << 10
_LONGEST_LINE = BLOCK  # a longer one is read in overlapping pieces
_OVERLAP = 1 << 10
_DIGITS = bytes.maketrans(b"123456789", b"000000000")


@cache
def _decoration() -> re.Pattern[bytes]:
    return re.compile(rb"\x1b(?:\[[0-9;?]{0,40}[A-Za-z]|\][^\x07\x1b\n]{0,500}(?:\x07|\x1b\\))?")


def plain(raw: bytes) -> bytes:
    if b"\x1b" in raw:
        raw = _decoration().sub(b"", raw)
    return raw.replace(b"\b", b"") if b"\b" in raw else raw


def shape_of(line: bytes) -> bytes:
    """With every digit as 0."""
    return line.translate(_DIGITS)


def text_of(line: bytes) -> str:
    return line.decode(errors="replace").strip()


class LineBuffer:
    """A line ends at a line feed or a carriage return, so that each state of a bar is a line."""

    __slots__ = ("_unfinished",)

    def __init__(self) -> None:
        self._unfinished = bytearray()

    @property
    def unfinished(self) -> bytes:
        return plain(bytes(self._unfinished))

    def blocks(self, data: bytes) -> Iterator[bytes]:
        if b"\n" not in data and b"\r" not in data and len(self._unfinished) + len(data) < _LONGEST_LINE:
            self._unfinished += data
            return
        if self._unfinished:
            data = b"".join((self._unfinished, data))
        start = 0
        while True:
            limit = start + BLOCK
            end = data.rfind(b"\n", start, limit) + 1
            end = data.rfind(b"\r", end or start, limit) + 1 or end
            if end:
                yield plain(data[start:end])
                start = end
            elif len(data) >= limit:
                # Between words, where there are any: half of a secret would not be recognised as one.
                yield plain(data[start : data.rfind(b" ", limit - _OVERLAP // 2, limit) + 1 or limit]) + b"\r"
                start = limit - _OVERLAP
            else:
                break
        self._unfinished = bytearray(data[start:])
