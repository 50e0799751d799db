"""One launch of a command, below a keeper."""

import contextlib
import marshal
import os
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path

import anyio

from guarded_run.process.console import Console
from guarded_run.process.relay import Relay


@cache
def original_environment() -> dict[str, str]:
    """As the guard was given it: Python adds LC_CTYPE to `os.environ` in the C locale."""
    entries = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    return {name: value for name, _, value in (entry.partition("=") for entry in entries) if name}


def _inherited_descriptors() -> list[int]:
    """The job needs them for `<(...)` arguments and for MPI's start-up socket."""
    inherited = []
    for fd in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError):
            if fd > 2 and os.get_inheritable(fd):
                inherited.append(fd)
    return inherited


class Job:
    """Run `watch` in a task to learn of its end, and `close` it in any case."""

    def __init__(
        self, argv: Sequence[str], environ: Mapping[str, str], console: Console, open_files: int | None = None
    ) -> None:
        self.relay = Relay(console)
        self.pid: int | None = None
        self.exit_code: int | None = None  # stays None if the keeper was killed
        self.start_error: str | None = None
        self.exited = anyio.Event()
        self.emptied = anyio.Event()  # no process is left below the keeper
        self._channel, theirs = socket.socketpair()
        with theirs:
            self._keeper = subprocess.Popen(
                [sys.executable, "-IS", str(Path(__file__).with_name("keeper.py")), str(theirs.fileno())],
                stdout=self.relay.stdout,
                stderr=self.relay.stderr,
                pass_fds=[theirs.fileno(), *_inherited_descriptors()],
                process_group=0,
            )
        self.keeper_pid = self._keeper.pid
        self._channel.sendall(marshal.dumps((list(argv), dict(environ), os.getpgrp(), open_files)))

    async def watch(self) -> None:
        while reports := await self._receive():
            for word, number in map(bytes.split, reports.splitlines()):
                if word == b"started":
                    self.pid = int(number)
                elif word == b"unstartable":
                    self.start_error = os.strerror(int(number))
                else:
                    self.exit_code = int(number)
                    self.exited.set()
        self.exited.set()
        self.emptied.set()

    async def _receive(self) -> bytes:
        await anyio.wait_readable(self._channel)
        try:
            return self._channel.recv(4096)
        except ConnectionResetError:
            return b""

    def close(self) -> None:
        """The keeper ends whatever is left. Call it after `watch` has returned or been cancelled."""
        self._channel.close()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.wait(5)
