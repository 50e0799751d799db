"""The words of a command, each knowing where it was written, so that an edit touches nothing else."""

from __future__ import annotations

import shlex
from collections.abc import Sequence
from itertools import takewhile
from operator import eq

from msgspec import Struct

UNKNOWN = "\ue000"  # stands for text that only running the command would tell


class Uneditable(Exception):
    """The word is in a user's file, or is the product of an expansion."""


class Source(Struct, frozen=True):
    """Shell text: a file, or the word after `bash -c`."""

    text: str
    path: str | None = None
    holder: Word | None = None


class Piece(Struct, frozen=True):
    """A stretch of a word, and the span of shell text that gave it."""

    text: str
    span: tuple[int, int] | None = None
    quote: str = ""  # the quotation mark that is open there


class Word(Struct, frozen=True):
    text: str
    position: int = 0  # in the source, or the index in argv if there is none
    source: Source | None = None
    pieces: tuple[Piece, ...] = ()
    end: int | None = None  # where in the source another word can follow

    @property
    def place(self) -> tuple[str, int] | None:
        """The file and the line, for a word from a script."""
        if self.source is None:
            return None
        if self.source.holder is not None:
            return self.source.holder.place
        return self.source.path or "", self.source.text.count("\n", 0, self.position) + 1


class Context(Struct, frozen=True):
    """What a command starts with."""

    variables: dict[str, str]  # the exported ones
    assigned: dict[str, Word] = {}  # the NAME=value words that set some of them
    cwd: str = ""  # from the guard's own
    conditional: bool = False  # the command may not run at all
    piped: bool = False  # a pipe hides its exit code
    logs: tuple[str, ...] = ()  # the files that `>` sends its output to


class Budget(Struct):
    """Bounds the work on one command. Scripts can call themselves, or expand without end."""

    left: int = 150_000  # a statement or a word costs about one

    def spend(self, amount: int) -> bool:
        self.left -= amount
        return self.left > 0


def words_of(argv: Sequence[str]) -> tuple[Word, ...]:
    return tuple(Word(text, index) for index, text in enumerate(argv))


def number(text: str | None) -> int | None:
    return int(text) if text and text.isascii() and text.isdigit() and len(text) < 16 else None


def shown(text: str) -> str:
    return text.replace(UNKNOWN, "...")


def replace_word(argv: Sequence[str], word: Word, text: str) -> tuple[str, ...]:
    if word.source is None:
        return (*argv[: word.position], text, *argv[word.position + 1 :])
    script = word.source.text
    for (start, end), new in reversed(_splices(word, script, text)):
        script = script[:start] + new + script[end:]
    return _replace_source(argv, word.source, script)


def insert_words(argv: Sequence[str], after: Word, texts: Sequence[str]) -> tuple[str, ...]:
    if after.source is None:
        return (*argv[: after.position + 1], *texts, *argv[after.position + 1 :])
    if after.end is None:
        raise Uneditable
    script = after.source.text
    return _replace_source(
        argv, after.source, f"{script[: after.end]} {shlex.join(texts)}{script[after.end :]}"
    )


def _replace_source(argv: Sequence[str], source: Source, script: str) -> tuple[str, ...]:
    if source.holder is None:
        raise Uneditable
    return replace_word(argv, source.holder, script)


def _splices(word: Word, script: str, text: str) -> list[tuple[tuple[int, int], str]]:
    """Rewrites the pieces from the first that differs to the last that does."""
    pieces = list(word.pieces)
    while len(pieces) > 1 and text.startswith(pieces[0].text):
        text = text[len(pieces.pop(0).text) :]
    while len(pieces) > 1 and text.endswith(pieces[-1].text):
        text = text[: len(text) - len(pieces.pop().text)]
    spans = [piece.span for piece in pieces if piece.span]
    if not spans or len(spans) < len(pieces):
        raise Uneditable
    first, (start, end) = pieces[0], spans[0]
    if script[start:end] == first.text:
        kept = sum(1 for _ in takewhile(bool, map(eq, first.text, text)))
        start, text = start + kept, text[kept:]
    if UNKNOWN in text:
        raise Uneditable
    return [((start, end), _escaped(text, first.quote)), *((span, "") for span in spans[1:])]


def _escaped(text: str, quote: str) -> str:
    if quote == "'":
        return text.replace("'", "'\"'\"'")
    if quote == '"':
        return "".join(f"\\{char}" if char in '\\"$`' else char for char in text)
    return shlex.quote(text)
