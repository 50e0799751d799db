"""What is launched, and the changes that were made to it."""

from typing import Literal

from msgspec import Struct

from guarded_run.causes import Cause


class Correction(Struct, frozen=True, kw_only=True):
    name: str
    reason: str
    diff: tuple[str, ...]  # lines that start with "- " or "+ "
    taken_back: bool = False


class Launch(Struct, frozen=True):
    argv: tuple[str, ...]
    env: dict[str, str | None] = {}  # laid over the guard's environment; None unsets
    open_files: int | None = None  # a soft limit
    resume: Correction | None = None  # how the command was told to continue from a checkpoint


class Edit(Struct, frozen=True):
    """One change, by its meaning: it applies to each node's command, however that is spelled."""

    kind: Literal["variable", "option", "config", "port", "layout", "open-files"]
    name: str
    value: str | None
    config_option: str = ""  # the option that names the file, for a "config" edit


class Change(Struct, frozen=True, kw_only=True):
    """A correction, with what it takes to apply it and to judge it."""

    correction: Correction
    edits: tuple[Edit, ...]
    cause: Cause = Cause.NONE
    attempt: int = 0  # the one that it answers
    kept: bool = False  # never taken back


class LaunchHistory(Struct, kw_only=True):
    changes: list[Change] = []
    resume: Change | None = None
    began_at: float | None = None
    earlier: dict[str, float] = {}  # the checkpoints that were there before this run, with their times


class Proposal(Struct, frozen=True, kw_only=True):
    """What can be changed in answer to a failure."""

    corrections: tuple[Correction, ...] = ()  # new ones, and earlier ones that are taken back
    advice: tuple[str, ...] = ()  # edits that the guard may not or cannot make
    suggested_command: str | None = None  # shell text, ready to paste
    suggestion: tuple[Edit, ...] = ()  # what `suggested_command` has more than the command that failed
    changes: tuple[Change, ...] = ()  # the whole history, once this is accepted

    @property
    def corrects(self) -> bool:
        return any(not correction.taken_back for correction in self.corrections)
