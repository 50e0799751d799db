"""RE2 over raw bytes. It runs in linear time, so no pattern can hang the guard."""

from collections.abc import Sequence
from functools import cache, cached_property
from typing import Any

from guarded_run.errors import UsageError

_LONGEST_PATTERN = 2000
_LARGEST_PROGRAM = 2000  # instructions; the worst time for a byte grows with it
_SET_MEMORY = 24 << 20


@cache
def _engine() -> Any:
    import re2

    return re2


def _options(memory: int) -> Any:
    options = _engine().Options()
    options.encoding = options.Encoding.LATIN1  # any byte is a character, so invalid UTF-8 is ordinary
    options.never_nl = True
    options.log_errors = False
    options.max_mem = memory
    return options


def _source(text: str) -> bytes:
    return b"(?m)" + text.encode(errors="replace")


class Pattern:
    """Matches within one line. Compiled on first use."""

    def __init__(self, text: str) -> None:
        self.text = text

    @cached_property
    def _compiled(self) -> Any:
        return _engine().compile(_source(self.text), _options(1 << 20))

    @cached_property
    def _alone(self) -> "PatternSet":
        return PatternSet([self.text], 1 << 20)

    @cached_property
    def names(self) -> dict[str, int]:
        return {name.decode(): number for name, number in self._compiled.groupindex.items()}

    def check(self, where: str) -> None:
        shown = repr(self.text[:60])
        if len(self.text) > _LONGEST_PATTERN:
            raise UsageError(f"{where}: {shown} is too long; the limit is {_LONGEST_PATTERN} characters")
        try:
            size = self._compiled.programsize
        except _engine().error as error:
            reason = error.args[0].decode(errors="replace").replace("(?m)", "")[:100]
            raise UsageError(
                f"{where}: bad pattern {shown}: {reason} (RE2 syntax has no look-around or back-references)"
            ) from None
        if size > _LARGEST_PROGRAM:
            raise UsageError(f"{where}: {shown} is too complex; use * or + in place of large counts")
        if self.occurs_in(b""):
            raise UsageError(f"{where}: {shown} matches an empty line; it must match some text")

    def occurs_in(self, text: bytes) -> bool:
        return bool(self._alone.matching(text))

    def start_in(self, line: bytes) -> int:
        found = self._compiled.search(line)
        return int(found.start()) if found else 0

    def groups(self, line: bytes) -> dict[str, str]:
        """The named groups that took part. In a pattern without names, the first group is called "1"."""
        if not self._compiled.groups or not (found := self._compiled.search(line)):
            return {}
        taken = ((name, found.group(number)) for name, number in (self.names or {"1": 1}).items())
        return {name: value.decode(errors="replace") for name, value in taken if value is not None}


class PatternSet:
    """Tells in one pass which of many patterns occur."""

    def __init__(self, patterns: Sequence[str], memory: int = _SET_MEMORY) -> None:
        self._set = _engine().Set.SearchSet(_options(memory))
        for text in patterns:
            self._set.Add(_source(text))
        try:
            self._set.Compile()
        except _engine().error:
            raise UsageError("the patterns are too complex together; use fewer or simpler ones") from None

    def matching(self, text: bytes) -> Sequence[int]:
        return self._set.Match(text) or ()
