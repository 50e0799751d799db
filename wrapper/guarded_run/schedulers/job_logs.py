"""Carries a job's log files across a requeue, which empties them unless they were opened for appending."""

import itertools
import os
import shutil
import stat
import zlib
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import BinaryIO

from guarded_run.records.files import open_for_append
from guarded_run.records.folder import RunFolder

_COMPARED = 64 * 1024


def log_files(named: Iterable[str]) -> list[Path]:
    """The regular files among `named` and our own output, which the job script may have redirected."""
    paths = dict.fromkeys(map(os.path.realpath, ("/proc/self/fd/1", *named, "/proc/self/fd/2")))
    return [Path(path) for path in paths if os.path.isfile(path)]


def save(log: Path, run_dir: Path) -> None:
    """Called again, it adds only what is new."""
    with log.open("rb") as source, open(open_for_append(_copy_of(log, run_dir)), "ab") as copy:
        source.seek(copy.tell())
        shutil.copyfileobj(source, copy)


def restore(log: Path, run_dir: Path) -> bool:
    """Puts the saved text before what the job has printed since. False if none was saved."""
    copy = _copy_of(log, run_dir)
    if not copy.exists():
        return False
    # In place, because the scheduler and the job script hold the file open.
    with copy.open("r+b") as earlier, log.open("r+b") as current:
        if not _starts_with(current, earlier):
            current.seek(0)
            earlier.seek(0, os.SEEK_END)
            shutil.copyfileobj(current, earlier)
            earlier.seek(0)
            current.seek(0)
            shutil.copyfileobj(earlier, current)
            current.flush()
            _write_on_at_the_end(os.fstat(current.fileno()))
    copy.unlink()
    return True


def rebuild(logs: Sequence[Path], run_dir: Path) -> None:
    """A guard that went down with its node saved nothing, but the run folder has the job's own output."""
    folder = RunFolder(run_dir)
    numbers = itertools.takewhile(lambda number: folder.attempt(number).exists(), itertools.count(1))
    parts = [part for number in numbers for part in folder.output_parts(number)]
    if sum(part.stat().st_size for part in parts) > sum(log.stat().st_size for log in logs):
        with open(open_for_append(_copy_of(logs[0], run_dir)), "ab") as copy:
            for part in parts:
                with part.open("rb") as output:
                    shutil.copyfileobj(output, copy)
        restore(logs[0], run_dir)


def _copy_of(log: Path, run_dir: Path) -> Path:
    return run_dir / f"earlier-{zlib.crc32(os.fsencode(log)):08x}.log"


def _starts_with(whole: BinaryIO, start: BinaryIO) -> bool:
    offset = max(0, start.seek(0, os.SEEK_END) - _COMPARED)
    start.seek(offset)
    whole.seek(offset)
    last = start.read()
    return whole.read(len(last)) == last


def _write_on_at_the_end(log: os.stat_result) -> None:
    """A shell's `>` does not append: it would write over what was put back."""
    for fd in (1, 2):
        own = os.fstat(fd)
        if stat.S_ISREG(own.st_mode) and os.path.samestat(own, log):
            os.lseek(fd, 0, os.SEEK_END)
