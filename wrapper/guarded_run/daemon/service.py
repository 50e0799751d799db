"""The daemon's life: its locks, its rounds and its signals."""

import contextlib
import fcntl
import os
import signal
import sys
import time
from collections.abc import Iterator
from pathlib import Path

from guarded_run.daemon.registry import Registry
from guarded_run.daemon.rounds import Round
from guarded_run.errors import UsageError
from guarded_run.records.files import open_for_append
from guarded_run.records.redaction import Redactor, inert
from guarded_run.records.systemd import Notifier

_LINGERS = 60.0  # how long `--once` stays for something that is about to come due
_LOCK_RETRY = 2.0
_BEAT = 1.0
_ENDING = {signal.SIGTERM, signal.SIGINT}


class Daemon:
    def __init__(self) -> None:
        self._registry = Registry()
        self._systemd = Notifier(os.environ)
        self._redactor = Redactor([], os.environ)
        self._said: set[str] = set()
        self._said_before: set[str] = set()
        try:
            self._registry.create()
        except OSError as error:
            raise UsageError(
                f"cannot write {self._registry.path}: {error.strerror}; set XDG_STATE_HOME"
            ) from None

    def once(self) -> int:
        """Exit code 1 if some job could not be seen to."""
        leave_at = time.monotonic() + _LINGERS
        troubles = 0
        while (done := self._round()) is not None:
            troubles |= bool(done.troubles)
            if time.monotonic() + done.again_in > leave_at:
                return troubles
            time.sleep(done.again_in)
        return troubles  # another daemon has the round

    def serve(self, interval: float) -> int:
        with _locked(self._registry.path / f"daemon-{os.uname().nodename}.lock") as is_alone:
            if not is_alone:
                raise UsageError("your daemon is already running on this machine")
            self._systemd.ready()
            while True:
                done = self._round()
                if done:
                    self._systemd.status(f"watching {done.watched} job(s)")
                if self._ends_within(min(interval, done.again_in if done else _LOCK_RETRY)):
                    self._systemd.stopping()
                    return 0

    def _round(self) -> Round | None:
        """Daemons on several login nodes, or of several clusters, take turns."""
        self._said_before, self._said = self._said, set()
        done = Round(self._registry, self._say, self._systemd.watchdog)
        try:
            with _locked(self._registry.path / "round.lock") as has_turn:
                if not has_turn:
                    return None
                done.run()
        except OSError as error:  # a home folder that is away for a while
            done.troubles += 1
            self._say(f"cannot use {self._registry.path}: {error.strerror}")
        return done

    def _ends_within(self, seconds: float) -> bool:
        """In a round a signal just ends the process, as the registry is made to bear."""
        before = signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING)
        try:
            until = time.monotonic() + seconds
            while True:
                self._systemd.watchdog()
                if signal.sigtimedwait(_ENDING, min(max(until - time.monotonic(), 0), _BEAT)):
                    return True
                if time.monotonic() >= until:
                    return False
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)

    def _say(self, text: str) -> None:
        """What was said in the last round too is not said again."""
        self._said.add(text)
        if text not in self._said_before:
            line = " ".join(inert(self._redactor.text(text)).split())
            with contextlib.suppress(OSError):
                print(f"guarded-run: {time.strftime('%F %T')} {line}", file=sys.stderr, flush=True)


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[bool]:
    with open(open_for_append(path), "ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except (
            OSError
        ) as error:  # where there are no locks, the receipts still keep a job from going in twice
            yield not isinstance(error, BlockingIOError)
        else:
            yield True
