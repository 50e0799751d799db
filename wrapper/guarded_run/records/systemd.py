"""Tells systemd that a service is ready, what it does and that it is alive: sd_notify(3)."""

import os
import socket
import time
from collections.abc import Mapping
from contextlib import suppress

from guarded_run.records.redaction import inert

_LONGEST_STATUS = 500


class Notifier:
    """Does nothing outside a unit of `Type=notify`. It never blocks and never raises."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        address = environ.get("NOTIFY_SOCKET", "")
        self._address = "\0" + address[1:] if address.startswith("@") else address
        self._status = ""
        self._next_beat = 0.0
        microseconds = environ.get("WATCHDOG_USEC", "")
        is_watched = microseconds.isdecimal() and environ.get("WATCHDOG_PID") in (None, str(os.getpid()))
        # A quarter of the limit, so that a lost or late beat does no harm.
        self._beat_interval = float(microseconds) / 4e6 if is_watched else None

    def ready(self) -> None:
        self._send("READY=1")

    def status(self, text: str) -> None:
        """`text` must be redacted. It is put on one line: a second would be read as a command."""
        if not self._address:
            return
        line = " ".join(inert(text).split())[:_LONGEST_STATUS]
        if line != self._status and self._send(f"STATUS={line}"):
            self._status = line

    def watchdog(self) -> None:
        now = time.monotonic()
        if self._beat_interval is not None and now >= self._next_beat and self._send("WATCHDOG=1"):
            self._next_beat = now + self._beat_interval

    def stopping(self) -> None:
        self._send("STOPPING=1")

    def _send(self, message: str) -> bool:
        if self._address.startswith(("/", "\0")):
            with suppress(OSError), socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as channel:
                channel.sendto(message.encode(errors="replace"), socket.MSG_DONTWAIT, self._address)
                return True
        return False
