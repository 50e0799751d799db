"""Finds checkpoints on disk and tells whole ones from half-written ones. It only ever reads."""

import glob
import json
import os
import re
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

_MOST_ENTRIES = 5000
_DEEPEST_FOLDER = 3
_LARGEST_JSON = 1 << 20
_LARGEST_HEADER = 8 << 20
_ZIP_START, _ZIP_END, _ZIP_END_SIZE = b"PK\x03\x04", b"PK\x05\x06", 22
_TENSOR_FILES = (
    ".pt",
    ".pth",
    ".ckpt",
    ".bin",
    ".safetensors",
    ".distcp",
    ".tar",
    ".pkl",
    ".npz",
    ".msgpack",
)
_SAVED_STATE = r"(?i)ckpt|checkpoint|snapshot|epoch|step|iter|last|latest|best|model|state|weights"
_SAVE_FOLDER = r"(?i)ckpt|checkpoint|snapshot|epoch|step|iter|last|latest|models?$|weights"


class Checkpoint(NamedTuple):
    saved_at: float
    step: int
    name: str  # from the output folder


def find_checkpoints(folder: str, patterns: Sequence[str], parts: Sequence[str] = ()) -> list[Checkpoint]:
    """Newest first, whole or not. One is as old as its first part, which is the last that is written."""
    names = (name for pattern in patterns for name in glob.iglob(pattern, root_dir=folder))
    found = []
    for name in islice(names, _MOST_ENTRIES):
        path = os.path.join(folder, name)
        last_written = _matching(path, parts[0]) if parts else []
        try:
            saved_at = os.path.getmtime(last_written[0] if last_written else path)
        except OSError:
            continue
        found.append(Checkpoint(saved_at, int((re.findall(r"[0-9]{1,12}", name) or ["0"])[-1]), name))
    return sorted(found, reverse=True)


def is_complete(path: str, parts: Sequence[str] = ()) -> bool:
    """Each of `parts` is there, and no file is cut short."""
    try:
        if not os.path.isdir(path):
            return _is_whole(Path(path))
        files = [file for file in islice(Path(path).iterdir(), _MOST_ENTRIES) if file.is_file()]
        if any(file.suffix == ".distcp" for file in files):
            parts = [*parts, ".metadata"]
        return (
            bool(os.listdir(path))
            and all(_matching(path, part) for part in parts)
            and all(map(_is_whole, files))
        )
    except (OSError, ValueError, RecursionError):
        return False


def newest_saved_state(paths: Iterable[str], since: float, *, every_subfolder: bool = False) -> float | None:
    """For a script of which nothing is known: when it last wrote what looks like a checkpoint.

    A subfolder with any other name may be another job's, as in a sweep.
    """
    times = []
    queue = deque((path, 0) for path in paths)
    for _ in range(_MOST_ENTRIES):
        if not queue:
            break
        path, depth = queue.popleft()
        folder, name = os.path.split(path.rstrip("/"))
        if _looks_saved(name, os.path.basename(folder)) and os.path.isfile(path):
            times.append(_saved_at(path))
        elif depth == 0 or (depth < _DEEPEST_FOLDER and (every_subfolder or re.search(_SAVE_FOLDER, name))):
            queue.extend((os.path.join(path, entry), depth + 1) for entry in entries(path))
    return max((time for time in times if time >= since), default=None)


def entries(folder: str) -> list[str]:
    """Some of its names, if there are very many."""
    try:
        with os.scandir(folder) as found:
            return [entry.name for entry in islice(found, _MOST_ENTRIES // 5)]
    except (OSError, ValueError):
        return []


def _saved_at(path: str) -> float:
    try:
        return os.path.getmtime(path) if _is_whole(Path(path)) else 0.0
    except (OSError, ValueError, RecursionError):
        return 0.0


def _looks_saved(name: str, folder: str) -> bool:
    if name.endswith(_TENSOR_FILES):
        return re.search(_SAVED_STATE, f"{folder}/{name}") is not None
    return re.fullmatch(r"(?i)(?:ckpt|checkpoint)[\w-]*(?:\.json|\.txt)?", name) is not None


def _matching(folder: str, part: str) -> list[str]:
    names = (name for pattern in part.split("|") for name in glob.iglob(pattern, root_dir=folder))
    return [os.path.join(folder, name) for name in islice(names, 1)]


def _is_whole(path: Path) -> bool:
    size = path.stat().st_size
    if not path.is_file() or not size:
        return path.is_file() and path.suffix not in (*_TENSOR_FILES, ".json", ".txt")
    with path.open("rb") as file:
        start = file.read(8)
        if path.suffix == ".json" and size < _LARGEST_JSON:
            json.loads(start + file.read())
        elif path.suffix == ".json":
            file.seek(size - 4)
            return (
                re.search(rb"(?:\S|\n)[]}]\s*\Z", file.read()) is not None
            )  # indented, it closes an inner part
        elif path.suffix == ".safetensors":
            header = int.from_bytes(start, "little")
            ends = re.findall(rb'"data_offsets": ?\[\d+, ?(\d+)\]', file.read(min(header, _LARGEST_HEADER)))
            return size >= 8 + header + max(map(int, ends), default=0)
        elif start.startswith(_ZIP_START):  # as torch.save writes
            file.seek(max(size - _ZIP_END_SIZE, 0))
            return file.read(4) == _ZIP_END
    return True
