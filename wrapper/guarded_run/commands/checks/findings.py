"""What a check reports, and what it may ask about the machine."""

from collections.abc import Callable, Sequence
from typing import Literal

from msgspec import Struct

from guarded_run.commands.command import NO_FILES, Files
from guarded_run.commands.words import Word, shown

Severity = Literal["error", "warning"]


class Finding(Struct, frozen=True):
    severity: Severity
    message: str
    check: str
    file: str | None = None
    line: int | None = None

    @property
    def where(self) -> str:
        return f"{self.file}:{self.line}: " if self.file else ""


class Machine(Struct, frozen=True, kw_only=True):
    files: Files = NO_FILES
    runs_here: bool = True  # False for a script that may be meant for another machine
    submitted: bool = False  # it asks a scheduler for a machine
    requested_gpus: int | None = None  # on each node
    gpus: Callable[[], int | None] = lambda: None
    is_port_taken: Callable[[int], bool] = lambda port: False
    free_bytes: Callable[[str], int | None] = lambda path: None
    masked: Callable[[Sequence[str]], Sequence[str]] = lambda words: words


def finding(severity: Severity, check: str, message: str, word: Word | None = None) -> Finding:
    file, line = (word.place if word else None) or (None, None)
    return Finding(severity, shown(message), check, file, line)
