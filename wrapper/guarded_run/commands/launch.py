"""What is launched, and the changes that were made to it."""

from msgspec import Struct


class Launch(Struct, frozen=True):
    argv: tuple[str, ...]
    env: dict[str, str | None] = {}  # laid over the guard's environment; None unsets
    open_files: int | None = None  # a soft limit


class Correction(Struct, frozen=True, kw_only=True):
    name: str
    reason: str
    diff: tuple[str, ...]  # lines that start with "- " or "+ "
    taken_back: bool = False


class Proposal(Struct, frozen=True, kw_only=True):
    """What can be changed in answer to a failure."""

    corrections: tuple[Correction, ...] = ()  # new ones, and earlier ones that are taken back
    advice: tuple[str, ...] = ()  # edits that the guard may not or cannot make
    suggested_command: str | None = None  # shell text, ready to paste

    @property
    def corrects(self) -> bool:
        return any(not correction.taken_back for correction in self.corrections)
