"""Keeps a run's summaries and state current. A full disk costs the records, never the job."""

import time
from pathlib import Path

import msgspec

from guarded_run.records import markdown
from guarded_run.records.files import replace_file
from guarded_run.records.folder import RunFolder
from guarded_run.records.journal import open_journal
from guarded_run.records.redaction import Redactor
from guarded_run.records.state import RunState
from guarded_run.summary import Summary


class Recorder:
    def __init__(self, folder: RunFolder, summary: Summary, state: RunState, redactor: Redactor) -> None:
        self.folder, self.summary, self.state = folder, summary, state
        self.redact = redactor.data
        self._journal = open_journal(folder.events, redactor)
        self.silenced = False  # another guard has the folder now
        self.write_error: str | None = None

    def log(self, event: str, **fields: object) -> None:
        if not self.silenced:
            attempts = self.summary.attempts
            self._journal.msg(event, attempt=attempts[-1].number if attempts else 0, **fields)

    def redacted(self) -> Summary:
        return msgspec.convert(self.redact(self.summary), Summary)

    def publish(self, *, with_state: bool = True) -> None:
        if self.silenced:
            return
        self.summary.updated_at = time.time()
        summary = self.redacted()
        try:
            if with_state:
                self.state.save(self.folder)
            replace_file(self.folder.summary_json, msgspec.json.format(msgspec.json.encode(summary)) + b"\n")
            replace_file(self.folder.summary_md, markdown.render(summary).encode())
            if metrics := self.state.settings.prometheus_file:
                from guarded_run.records import prometheus

                replace_file(Path(self.state.cwd, metrics), prometheus.render(summary).encode(), mode=0o644)
        except OSError as error:
            self.write_error = error.strerror
        else:
            self.write_error = None
