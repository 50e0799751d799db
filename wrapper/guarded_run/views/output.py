"""Reads the kept copies of a job's output, across parts and attempts, and makes them safe to show."""

import io
import os
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from msgspec import Struct

from guarded_run.records.folder import RunFolder
from guarded_run.records.redaction import Redactor

_BLOCK = 1 << 18
_LONGEST_LINE = 1 << 20
_POLL_SECONDS = 0.25


class Position(Struct, frozen=True, order=True):
    attempt: int = 0
    part: int = 0
    offset: int = 0


class Copies:
    """The output of one rank, or all of it; of one attempt, or of each in turn."""

    def __init__(self, folder: RunFolder, attempt: int | None, rank: int | None) -> None:
        self._folder = folder
        self._attempt = attempt
        self._rank = rank

    def attempts(self) -> list[int]:
        return sorted(_numbers(self._folder.path, "attempt-", ""))

    def ranks(self) -> list[int]:
        folders = map(self._folder.attempt, self._chosen())
        return sorted({rank for folder in folders for rank in _numbers(folder, "rank-", ".log")})

    def _chosen(self) -> list[int]:
        return self.attempts() if self._attempt is None else [self._attempt]

    def _parts(self, from_attempt: int = 0) -> Iterator[tuple[Position, Path]]:
        for attempt in self._chosen():
            if attempt >= from_attempt:
                for index, path in enumerate(self._folder.output_parts(attempt, self._rank)):
                    yield Position(attempt, int(path.suffix[1:]) if index else 0), path

    def before_last(self, lines: int) -> Position:
        """Where the last `lines` lines begin."""
        is_end = True
        for start, path in reversed(list(self._parts())):
            with _open(path) as file:
                end = file.seek(0, os.SEEK_END)
                while end:
                    begin = file.seek(max(end - _BLOCK, 0))
                    block = file.read(end - begin)
                    wanted = max(lines + (is_end and block.endswith(b"\n")), 1)
                    if block.count(b"\n") >= wanted:
                        kept = len(block.rsplit(b"\n", wanted)[0]) + 1
                        return Position(start.attempt, start.part, begin + kept)
                    lines, end, is_end = wanted - block.count(b"\n"), begin, False
        return Position()

    def read(self, position: Position, goes_on: Callable[[], bool]) -> Iterator[bytes | str]:
        """Blocks of output, and a remark wherever what follows does not continue what came before."""
        announced = 0
        while True:
            is_last_round = not goes_on()  # asked first, so that the final lines are not missed
            for start, path in self._parts(position.attempt):
                if (start.attempt, start.part) < (position.attempt, position.part):
                    continue
                if start.attempt != announced:
                    announced = start.attempt
                    yield f"attempt {announced}" if len(self._chosen()) > 1 else ""
                if start.attempt == position.attempt and start.part > position.part + 1:
                    yield "output was dropped here, to keep the copy small"
                position = max(position, start)
                with _open(path) as file:
                    file.seek(position.offset)
                    while block := file.read(_BLOCK):
                        position = Position(start.attempt, start.part, position.offset + len(block))
                        yield block
            if is_last_round:
                return
            time.sleep(_POLL_SECONDS)


def _open(path: Path) -> io.BufferedIOBase:
    try:
        return path.open("rb")
    except FileNotFoundError:  # the guard has just dropped this part
        return io.BytesIO()


def _numbers(folder: Path, prefix: str, suffix: str) -> Iterator[int]:
    for path in folder.glob(f"{prefix}*{suffix}"):
        digits = path.name.removeprefix(prefix).removesuffix(suffix)
        if digits.isdecimal():
            yield int(digits)


def made_safe(pieces: Iterable[bytes | str], redactor: Redactor, redraw: bool) -> Iterator[bytes | str]:
    """Without escapes and secrets. Only whole lines pass, since half a token cannot be recognised.

    `redraw` keeps the carriage returns of progress bars; otherwise each drawing gets a line.
    """

    def clean(data: bytes) -> bytes:
        text = data.decode(errors="replace").replace("\r\n", "\n")
        if redraw:
            return "\r".join(map(redactor.text, text.split("\r"))).encode()
        return redactor.text(text.replace("\n\r", "\n").replace("\r", "\n")).encode()

    held = b""
    for piece in pieces:
        if isinstance(piece, str):
            if held:
                yield clean(held + b"\n")
            held = b""
            yield piece
            continue
        held += piece
        if end := _safe_end(held):
            yield clean(held[:end])
            held = held[end:]
    if held:
        yield clean(held + b"\n")


def _safe_end(data: bytes) -> int:
    if len(data) > _LONGEST_LINE:
        return max(data.rfind(b"\n") + 1, data.rfind(b" ", -_BLOCK, -4096) + 1) or len(data)
    end = max(data.rfind(b"\n") + 1, data.rfind(b"\r"))
    key = data.rfind(b"-----BEGIN ", max(end - 16384, 0), end)
    if key >= 0 and data.find(b"-----END ", key, end) < 0:  # a private key has many lines
        return data.rfind(b"\n", 0, key) + 1
    return end
