"""Finds and reads the logs that `explain` is given."""

import gzip
import os
import re
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from io import BufferedReader
from pathlib import Path
from typing import cast

from msgspec import Struct

from guarded_run.errors import UsageError
from guarded_run.reading.lines import BLOCK
from guarded_run.reading.origins import Origin
from guarded_run.records.folder import RunFolder

MOST_FILES = 100_000
_LOG_NAME = (
    r"(?i)\.(?:log|out|err|txt|[oe]\d*|ou|er|\d+)(?:\.gz)?$|^[^.]*(?:std(?:out|err)|log|rank)[^.]*(?:\.gz)?$"
)
_RANK_IN_PATH = (
    ("local_rank", r"attempt_\d+/(\d{1,7})/std(?:out|err)\.log"),  # torchrun
    ("rank", r"(?i)(?<![a-z])(?:global_?)?rank[._-]?(\d{1,7})(?:/std(?:out|err)[^/]*|(?:\D[^/]*)?)$"),
    ("rank", r"@\d+\.(\d{1,7})\.(?:out|err)$"),  # Open MPI 5
    ("rank", r"(?:^|/)\d+_(\d{1,7})_log\.(?:out|err)$"),  # submitit
)
_UNREADABLE = {
    (b"\xff\xfe", b"\xfe\xff"): "it is UTF-16; convert it with iconv -f UTF-16 -t UTF-8",
    (
        b"\xfd7zXZ",
        b"\x28\xb5\x2f\xfd",
        b"BZh91AY",
        b"PK\x03\x04",
    ): "only gzip is unpacked; pipe it into explain -",
}


class Log(Struct, frozen=True):
    name: str  # the parts of one log share it
    path: Path | None  # None is standard input
    origin: Origin = Origin()


def find_logs(arguments: Sequence[str]) -> list[Log]:
    logs = []
    for argument in dict.fromkeys(arguments):
        path = Path(argument)
        if argument == "-":
            logs.append(Log("-", None))
        elif os.path.isdir(path):
            logs += _in_folder(path)
        elif os.path.exists(path):
            logs.append(_log(path))
        else:
            raise UsageError(f"no such log: {argument}; give a file, a .gz, a folder of logs, or - for stdin")
    return logs


def total_size(logs: Sequence[Log]) -> int | None:
    paths = [log.path for log in logs if log.path and log.path.is_file()]
    return sum(path.stat().st_size for path in paths) if len(paths) == len(logs) else None


def _log(path: Path) -> Log:
    for field, pattern in _RANK_IN_PATH:
        if found := re.search(pattern, str(path.absolute())):
            number = int(found[1])
            return Log(str(path), path, Origin(rank=number) if field == "rank" else Origin(local_rank=number))
    return Log(str(path), path)


def _natural(name: str) -> list[str]:
    return [part.zfill(12) if part.isdigit() else part for part in re.split(r"(\d+)", name)]


def _in_folder(folder: Path) -> list[Log]:
    paths: list[Path] = []
    seen = 0
    for parent, folders, files in os.walk(folder):
        # Of a launcher's or the guard's attempts, the last one tells how the job ended.
        attempts = sorted((name for name in folders if re.fullmatch(r"attempt[-_]\d+", name)), key=_natural)
        folders[:] = sorted((n for n in folders if n not in attempts[:-1] and n[0] != "."), key=_natural)
        paths += (Path(parent, name) for name in sorted(files, key=_natural))
        seen += len(files) + 1
        if seen > MOST_FILES:
            raise UsageError(f"{folder} holds over {MOST_FILES:,} files; name the logs, or a smaller folder")
    if guarded := _of_guarded_run(folder, paths):
        return guarded
    paths = [path for path in paths if re.search(_LOG_NAME, path.name) and path.is_file()]
    if not paths:
        raise UsageError(f"no logs in {folder} (*.log, *.out, *.err, *.txt, stdout, stderr); name the files")
    return [_log(path) for path in paths]


def _of_guarded_run(folder: Path, paths: Sequence[Path]) -> list[Log]:
    """The whole output is in parts, and the per-rank copies repeat it."""
    for path in paths:
        found = re.fullmatch(r"attempt-(\d+)", path.parent.name)
        if found and folder in (path.parent, path.parent.parent):
            parts = RunFolder(path.parent.parent).output_parts(int(found[1]))
            return [Log(str(parts[0]), part) for part in parts]
    return []


def read_log(log: Log, advance: Callable[[int], object], warn: Callable[[str], None]) -> Iterator[bytes]:
    try:
        with log.path.open("rb") if log.path else nullcontext(sys.stdin.buffer) as file:
            yield from _chunks(log.name, cast(BufferedReader, file), advance)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        warn(f"{log.name} is damaged, so only its start was read: {error}")
    except OSError as error:
        raise UsageError(f"cannot read {log.name}: {error.strerror}") from None


def _chunks(name: str, file: BufferedReader, advance: Callable[[int], object]) -> Iterator[bytes]:
    start = file.peek(8)
    for signatures, reason in _UNREADABLE.items():
        if start.startswith(signatures):
            raise UsageError(f"cannot read {name}: {reason}")
    is_packed = start.startswith(b"\x1f\x8b")
    stream, done = gzip.GzipFile(fileobj=file) if is_packed else file, 0
    while chunk := stream.read1(BLOCK):
        position = file.tell() if is_packed and file.seekable() else done + len(chunk)
        advance(position - done)
        done = position
        yield chunk
