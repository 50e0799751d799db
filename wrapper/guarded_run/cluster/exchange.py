"""A folder that every node sees, in which each party writes only files of its own. Everything here blocks."""

import contextlib
import fcntl
import json
import os
import time
from collections.abc import Callable
from pathlib import Path
from typing import Generic, TypeVar

import msgspec

from guarded_run.cluster.messages import Orders, Report
from guarded_run.records.files import replace_file

HEAD = "head"  # the deciding guard's name
_LARGEST_MESSAGE = 16 << 20

Message = TypeVar("Message", Orders, Report)


class Pace:
    """Intervals in seconds. They grow with the job, so that the load on the file server does not."""

    def __init__(self, members: int) -> None:
        self.look = max(0.1, members / 500)
        self.beat = max(2.0, members / 50)
        self.round_trip = 2 * self.look
        self.notice = self.round_trip + 0.1  # in which an order reaches every member
        self.silence = 15 + 3 * self.beat  # after which a member is no longer waited for
        self.arrival = 30 + 4 * self.look  # for a party that has not been heard yet


class Exchange:
    def __init__(self, path: Path) -> None:
        self.path = path

    def claim(self, name: str) -> None:
        """Raises FileExistsError if the name is taken. The lock lasts as long as this process."""
        fd = os.open(self.path / f"{name}.lock", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
        with contextlib.suppress(OSError):  # not every file system has locks
            fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)

    def is_locked(self, name: str) -> bool | None:
        """None where that cannot be told."""
        try:
            with (self.path / f"{name}.lock").open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except OSError:
            return None
        return False

    def refresh(self) -> None:
        """Opening a folder makes an NFS client drop what it remembers of the names in it."""
        with contextlib.suppress(OSError):
            os.close(os.open(self.path, os.O_RDONLY | os.O_DIRECTORY))

    def names(self, prefix: str) -> list[str]:
        try:
            files = os.listdir(self.path)
        except OSError:
            return []
        return [
            file.removesuffix(".json") for file in files if file.startswith(prefix) and file.endswith(".json")
        ]

    def write(self, name: str, message: Orders | Report) -> bool:
        # msgspec's own encoder refuses a command that is not valid UTF-8.
        content = json.dumps(msgspec.to_builtins(message), separators=(",", ":")).encode()
        try:
            replace_file(self.path / f"{name}.json", content)
        except OSError:
            return False
        return True

    def read(self, name: str) -> bytes:
        try:
            with (self.path / f"{name}.json").open("rb") as file:
                return file.read(min(os.fstat(file.fileno()).st_size, _LARGEST_MESSAGE))
        except OSError:
            return b""

    def remove(self, name: str) -> None:
        with contextlib.suppress(OSError):
            (self.path / f"{name}.json").unlink()


class Peer(Generic[Message]):
    """Another party: its newest message, and whether it is still there."""

    def __init__(
        self,
        exchange: Exchange,
        name: str,
        kind: type[Message],
        pace: Pace,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.name = name
        self.message: Message | None = None
        self.silence = 0.0
        self.gone = False  # its process has ended; where locks do not reach across nodes, never known
        self._exchange, self._pace, self._clock = exchange, pace, clock
        self._kind: type[Message] = kind
        self._content = b""
        self._looked_at = clock()
        self._was_locked = False

    def look(self) -> None:
        content = self._exchange.read(self.name)
        now = self._clock()
        # Time in which we were suspended, or our own file system stalled, is not held against it.
        self.silence += min(now - self._looked_at, 1 + self._pace.round_trip)
        self._looked_at = now
        if content != self._content:
            with contextlib.suppress(ValueError, RecursionError):
                message = msgspec.convert(json.loads(content), self._kind)
                if self.message is None:
                    self._was_locked = bool(self._exchange.is_locked(self.name))
                self.message, self._content, self.silence, self.gone = message, content, 0.0, False
        if self.silence > 1.5 * self._pace.beat:
            self.gone = self._was_locked and self._exchange.is_locked(self.name) is False
