"""Tells people and the records what happens, and keeps the guard's own bugs away from the job."""

import contextlib
import os
import traceback
from collections.abc import Iterator
from typing import TYPE_CHECKING, Literal

from guarded_run.causes import Cause
from guarded_run.process.console import Console
from guarded_run.records import systemd
from guarded_run.records.recorder import Recorder

if TYPE_CHECKING:
    from guarded_run.records.notifications import Notifier

_MOST_NOTES = 50


class Announcer:
    def __init__(self, console: Console, recorder: Recorder, notifier: "Notifier | None") -> None:
        self.say = console.say
        self.service = systemd.Notifier(os.environ)
        self.bugs = 0
        self._troubled: set[str] = set()
        self._recorder = recorder
        self._notifier = notifier

    def note(self, text: str) -> None:
        """Said once in a run, and kept in its summary."""
        notes = self._recorder.summary.notes
        if not {text, *self._recorder.redact([text])} & set(notes):
            notes[:] = [*notes[1 - _MOST_NOTES :], text]
            self.say(text)
            self._recorder.log("note", text=text)

    def notify(
        self, kind: Literal["warning", "restart", "requeue", "gave-up", "finished"], text: str
    ) -> None:
        if self._notifier:
            with self.contained("notifying"):
                summary = self._recorder.redacted()
                cause = "" if summary.cause is Cause.NONE else f" ({summary.cause})"
                self._notifier.send(kind, f"guarded-run {summary.run_id}: {kind}{cause}", text, summary)

    def warn(self, text: str) -> None:
        self.say(text)
        self.notify("warning", text)

    def close(self, timeout: float) -> None:
        if self._notifier:
            self._notifier.close(timeout)

    @contextlib.contextmanager
    def contained(self, activity: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # noqa: BLE001 - the one place: no bug of ours may end the job
            self.bugs += 1
            if activity in self._troubled:
                return
            self._troubled.add(activity)
            self._recorder.log("bug", activity=activity, traceback=traceback.format_exc())
            self.note(f"internal error while {activity}: {error!r}; the job is left alone (see events.jsonl)")
