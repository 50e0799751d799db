"""Tells people what happened, through Apprise and a hook command. Neither can hold up the guard."""

import importlib.util
import json
import os
import signal
import subprocess
import sys
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Literal

from guarded_run.errors import UsageError
from guarded_run.records.redaction import Redactor
from guarded_run.settings import Settings
from guarded_run.summary import Summary

Kind = Literal["warning", "restart", "requeue", "gave-up", "finished"]

DELIVERY_LIMIT = 60.0
WARNINGS_AN_HOUR = 5
_ORDER_WAIT = 3.0  # how long a message waits for the one before it, so that a stuck one blocks nothing
_LONGEST_TITLE = 200
_LONGEST_BODY = 4000
_LONGEST_COMPLAINT = 300
_APPRISE = (sys.executable, "-P", "-m", "guarded_run.records.apprise_child")


def _say_on_stderr(text: str) -> None:
    with suppress(OSError):
        os.write(2, f"guarded-run: {text}\n".encode(errors="replace"))


class Notifier:
    """`say` is told of each failed delivery, from another thread."""

    def __init__(
        self, settings: Settings, redactor: Redactor, say: Callable[[str], None] = _say_on_stderr
    ) -> None:
        self._addresses = [address.strip() for address in settings.notify]
        self._hook = settings.notify_command
        self._redactor = redactor
        self._say = say
        self._warned_at: deque[float] = deque(maxlen=WARNINGS_AN_HOUR)
        self._deliveries: list[threading.Thread] = []
        self._children: set[subprocess.Popen[bytes]] = set()
        self._closed = False
        if self._addresses:
            if importlib.util.find_spec("apprise") is None:
                raise UsageError("notify needs Apprise: pip install 'guarded-run[notify]'")
            if problem := self._run(_APPRISE, {"addresses": self._addresses}, {}):
                raise UsageError(f"notify: {problem}; write one like slack://TOKEN or mailto://USER:KEY@HOST")
        if self._hook and (problem := self._run(("/bin/sh", "-n", "-c", self._hook), {}, {})):
            raise UsageError(f"notify_command is not a valid shell command: {problem}")

    def send(self, kind: Kind, title: str, body: str, summary: Summary) -> None:
        if kind == "warning" and not self._may_warn():
            return
        message = {
            "kind": kind,
            "title": " ".join(self._clean(title).split())[:_LONGEST_TITLE],
            "body": self._clean(body)[:_LONGEST_BODY],
            "run_dir": self._clean(summary.run_dir),
        }
        if self._addresses:
            self._start("notify", _APPRISE, {"addresses": self._addresses, "message": message}, {})
        if self._hook:
            # The job's text reaches the shell as data only: on stdin and in variables.
            variables = {f"NOTIFY_{name.upper()}": value for name, value in message.items()}
            request = {**message, "summary": self._redactor.data(summary)}
            self._start("notify_command", ("/bin/sh", "-c", self._hook), request, variables)

    def close(self, timeout: float) -> None:
        """Gives what is under way `timeout` seconds, then ends it."""
        self._wait(timeout)
        self._closed = True
        for child in list(self._children):
            _kill_group(child)
        self._wait(1)

    def _wait(self, timeout: float) -> None:
        deadline = time.monotonic() + timeout
        for delivery in self._deliveries:
            delivery.join(max(deadline - time.monotonic(), 0))

    def _clean(self, text: str) -> str:
        return str(self._redactor.data(text))

    def _may_warn(self) -> bool:
        now = time.monotonic()
        if len(self._warned_at) == WARNINGS_AN_HOUR and now - self._warned_at[0] < 3600:
            return False
        self._warned_at.append(now)
        return True

    def _start(self, channel: str, argv: Sequence[str], request: object, variables: dict[str, str]) -> None:
        self._deliveries = [delivery for delivery in self._deliveries if delivery.is_alive()]
        earlier = [delivery for delivery in self._deliveries if delivery.name == channel]

        def deliver() -> None:
            if earlier:
                earlier[-1].join(_ORDER_WAIT)
            if problem := self._run(argv, request, variables):
                self._say(f"{channel}: a notification was not delivered: {problem}")

        thread = threading.Thread(target=deliver, name=channel, daemon=True)
        try:
            thread.start()
        except RuntimeError as error:  # the job has used up the limit on processes
            self._say(f"{channel}: a notification was not delivered: {error}")
        else:
            self._deliveries.append(thread)

    def _run(self, argv: Sequence[str], request: object, variables: Mapping[str, str]) -> str | None:
        """What went wrong, if anything. The request goes on stdin, where `ps` does not show it."""
        if self._closed:
            return "the guard was exiting"
        try:
            # Non-blocking: neither a chatty child nor a helper that it leaves can hold anyone up.
            read_end, write_end = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
            with open(read_end, "rb", buffering=0) as complaints, open(write_end, "wb") as stderr:
                child = subprocess.Popen(
                    argv,
                    stdin=subprocess.PIPE,
                    stdout=subprocess.DEVNULL,
                    stderr=stderr,
                    env={**os.environ, **variables},
                    start_new_session=True,
                )
                if not self._ends_in_time(child, json.dumps(request).encode() + b"\n"):
                    return "it took too long"
                complaint = self._clean((complaints.read(65536) or b"").decode(errors="replace")).strip()
        except OSError as error:
            return error.strerror
        if child.returncode == 0:
            return None
        return complaint.rpartition("\n")[2][:_LONGEST_COMPLAINT] or f"exit code {child.returncode}"

    def _ends_in_time(self, child: "subprocess.Popen[bytes]", request: bytes) -> bool:
        self._children.add(child)
        try:
            child.communicate(request, 0 if self._closed else DELIVERY_LIMIT)
        except subprocess.TimeoutExpired:
            _kill_group(child)
            child.communicate()
        self._children.discard(child)
        return child.returncode != -signal.SIGKILL


def _kill_group(child: "subprocess.Popen[bytes]") -> None:
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(child.pid, signal.SIGKILL)
