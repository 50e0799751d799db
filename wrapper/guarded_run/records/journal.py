"""events.jsonl: one redacted JSON object a line."""

import contextlib
import os
import sys
import time
from pathlib import Path
from typing import Any

import msgspec

from guarded_run.records.files import open_for_append
from guarded_run.records.redaction import Redactor

# structlog loads rich if it is installed, for a renderer that we do not use: 40 ms and 8 MB.
_had_rich = sys.modules.setdefault("rich", None) is not None  # type: ignore[arg-type]
import structlog  # noqa: E402

if not _had_rich:
    del sys.modules["rich"]


class _Appender:
    def __init__(self, path: Path) -> None:
        self._path = path

    def msg(self, row: bytes) -> None:
        with contextlib.suppress(OSError):
            fd = open_for_append(self._path)
            try:
                size = os.fstat(fd).st_size
                if os.write(fd, row + b"\n") <= len(row):  # a full disk must not leave half a row
                    os.ftruncate(fd, size)
            finally:
                os.close(fd)


def open_journal(path: Path, redactor: Redactor) -> structlog.BoundLogger:
    """Write with `.msg(event, **fields)`. A row that the disk refuses is dropped."""

    def render(_logger: Any, _method: str, event: structlog.typing.EventDict) -> bytes:
        return msgspec.json.encode(redactor.data({"event": event.pop("event"), "time": time.time(), **event}))

    return structlog.BoundLogger(_Appender(path), [render], {})
