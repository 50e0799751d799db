"""Supervising from Python. The guard runs as a child process, so it leaves the caller's signals alone."""

import json
import os
import signal
import socket
import subprocess
import sys
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Any

import anyio
import msgspec

from guarded_run.errors import UsageError
from guarded_run.records.redaction import Redactor
from guarded_run.summary import Summary

Word = str | os.PathLike[str]


def _plain(value: Any) -> object:
    if isinstance(value, timedelta):
        return value.total_seconds()
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    raise UsageError(
        f"a setting cannot be a {type(value).__name__}; use a string, a number, a path or a list"
    )


class GuardProcess:
    """A running guard. If the caller dies, the guard cancels the job."""

    def __init__(
        self,
        command: Sequence[Word],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Word | None = None,
        config: Word | None = None,
        **settings: object,
    ) -> None:
        if isinstance(command, str) or not command:
            raise UsageError('the command must be a list of words, like ["torchrun", "train.py"]')
        words = [str(word) for word in command]
        request = json.dumps({"command": words, "config": config, "settings": settings}, default=_plain)
        self._redactor = Redactor(words, env or os.environ)
        self._channel, theirs = socket.socketpair()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, "-Pm", "guarded_run.supervisor.embedded", str(theirs.fileno())],
                env=env,
                cwd=cwd,
                pass_fds=[theirs.fileno()],
            )
        self._channel.sendall(request.encode() + b"\n")
        self._answer = b""

    def send_signal(self, number: int) -> None:
        self.process.send_signal(number)

    def wait(self) -> Summary:
        """Raises UsageError for bad settings. It can be called again after an interruption."""
        while not self._answer.endswith(b"\n") and (data := self._channel.recv(1 << 16)):
            self._answer += data
        code = self.process.wait()
        self._channel.close()
        if not self._answer.endswith(b"\n"):
            raise ChildProcessError(f"the guard ended without a summary (exit code {code})")
        answer: Summary | str = msgspec.json.decode(self._answer, type=Summary | str)
        if isinstance(answer, str):
            raise UsageError(self._redactor.text(answer))
        return answer

    def cancel(self) -> None:
        """Ends the job, and waits for that."""
        self.send_signal(signal.SIGTERM)
        self.process.wait()
        self._channel.close()

    def fileno(self) -> int:
        """Readable when `wait` has little left to wait for."""
        return self._channel.fileno()


def run(command: Sequence[Word], **options: Any) -> Summary:
    """Supervises `command` and returns the summary, also of a failure.

    `options` are the settings, such as `max_restarts=5` or `idle_limit="2m"`, and `config`, `env` and `cwd`.
    """
    guard = GuardProcess(command, **options)
    try:
        return guard.wait()
    finally:
        guard.cancel()


async def run_async(command: Sequence[Word], **options: Any) -> Summary:
    """As `run`, on asyncio or trio. Cancelling the task cancels the job."""
    guard = GuardProcess(command, **options)
    try:
        await anyio.wait_readable(guard.fileno())
        return await anyio.to_thread.run_sync(guard.wait)
    finally:
        with anyio.CancelScope(shield=True):
            await anyio.to_thread.run_sync(guard.cancel)
