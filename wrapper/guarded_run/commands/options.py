"""Options, in the spellings that launchers and training programs accept."""

import os
import re
from collections.abc import Sequence
from functools import cache
from typing import Literal

from msgspec import Struct

from guarded_run.commands.words import UNKNOWN, Word, number

_OVERRIDE = r"\+{0,2}[A-Za-z_][\w./@-]*="  # Hydra's a.b=c
_PROGRAM = r"python[\d.]*|.*\.(?:py|sh)|bash|sh|env|torchrun|accelerate|deepspeed|litgpt|guarded-run"


class Tool(Struct, frozen=True):
    """The options of a program that starts another. `a|b` names one option, which is then known as `a`."""

    name: str
    flags: str = ""
    valued: str = ""
    pairs: str = ""  # these take two values
    # getopt: -N2 is -N 2, and a long name may be cut short. words: -np is one name.
    style: Literal["getopt", "words"] = "getopt"
    operands: int = 0  # words between its options and the command, such as timeout's duration


class Option(Struct, frozen=True):
    key: str
    spelling: str  # its name as written, with the "=" if it has one
    value: str | None
    word: Word  # the one that ends in the value
    first_value: str = ""  # of a pair

    def written(self, value: str | None) -> str:
        joined = self.word.text == self.spelling + (self.value or "")
        return self.spelling if value is None else f"{self.spelling}{'' if joined else ' '}{value}"


class Call(Struct, frozen=True):
    """A launcher or a program, with its own options."""

    name: str
    words: tuple[Word, ...]
    options: tuple[Option, ...] = ()
    partial: bool = False  # an expansion may hide more options

    def find(self, *names: str) -> Option | None:
        """The last one given, as that is the one that counts."""
        keys = [key_of(name) for name in names]
        return next((option for option in reversed(self.options) if option.key in keys), None)

    def value(self, *names: str) -> str | None:
        option = self.find(*names)
        return option.value if option else None

    def count(self, *names: str) -> int | None:
        return number(self.value(*names))


def key_of(name: str) -> str:
    return name.lstrip("-+").rstrip("=").replace("_", "-")


def is_override(text: str) -> bool:
    return "=" in text and re.match(_OVERRIDE, text) is not None


def read_tool(tool: Tool, words: Sequence[Word], start: int) -> Call:
    """Reads the options from `words[start]` on. The call's words end where the next command begins."""
    options: list[Option] = []
    partial = False
    index = start
    while index < len(words):
        text = words[index].text
        if text == UNKNOWN and _hides_options(words[index + 1 :]):
            partial, index = True, index + 1
        elif text.startswith("-") and text not in ("-", "--"):
            index += _read_option(tool, words[index : index + 3], options)
        else:
            break
    return Call(tool.name, tuple(words[:index]), tuple(options), partial)


def read_program(name: str, words: Sequence[Word]) -> Call:
    """Its options are not known, so the word after one is taken as its value unless it is another."""
    options = []
    partial = False
    taken = None
    for word, following in zip(words[1:], [*words[2:], None], strict=False):
        spelling, equals, value = word.text.partition("=")
        if _is_option(word.text) and not equals:
            taken = None if following is None or _is_option(following.text) else following
            options.append(Option(key_of(spelling), spelling, taken.text if taken else None, taken or word))
        elif _is_option(word.text) or is_override(word.text):
            options.append(Option(key_of(spelling), f"{spelling}=", value, word))
        elif word.text == UNKNOWN and word is not taken:
            partial = True
    return Call(name, tuple(words), tuple(options), partial)


def _is_option(text: str) -> bool:
    return text.startswith("-") and text.lstrip("-")[:1].isalpha()


def _looks_like_program(text: str) -> bool:
    return re.fullmatch(_PROGRAM, os.path.basename(text)) is not None


def _hides_options(following: Sequence[Word]) -> bool:
    """Whether an unknown word stands for options, as in `torchrun $ARGS train.py`, or for the program."""
    return any(_looks_like_program(word.text) for word in following[:40])


@cache
def _table(tool: Tool) -> dict[str, tuple[str, int]]:
    """Each spelling's key, and how many values it takes."""
    groups = enumerate((tool.flags, tool.valued, tool.pairs))
    names = [(entry.split("|"), values) for values, group in groups for entry in group.split()]
    return {name: (spellings[0], values) for spellings, values in names for name in spellings}


def _read_option(tool: Tool, words: Sequence[Word], options: list[Option]) -> int:
    """Adds what the first word says, and returns how many words that took."""
    table, word = _table(tool), words[0]
    spelling, equals, value = word.text.partition("=")
    name = key_of(spelling)
    if tool.style == "getopt" and not spelling.startswith("--"):
        for at, name in enumerate(word.text[1:], 2):
            key, values = table.get(name, (name, 0))
            if word.text[at:] and (values or word.text[at].isdigit()):
                options.append(Option(key, word.text[:at], word.text[at:], word))
                return 1
            if word.text[at:]:
                options.append(Option(key, f"-{name}", None, word))
        equals = ""
    elif tool.style == "getopt" and name not in table:
        meant = {table[known][0] for known in table if known.startswith(name)}
        name = meant.pop() if len(meant) == 1 else name
    key, values = table.get(name) or (name, _guess_values(name, words[1:]))
    if equals or not values or len(words) <= values:
        options.append(Option(key, spelling + equals, value if equals else None, word))
        return 1
    options.append(Option(key, spelling, words[values].text, words[values], words[1].text))
    return 1 + values


def _guess_values(name: str, following: Sequence[Word]) -> int:
    """For an option of a plug-in, or of a newer version."""
    if len(name) == 1 or not following or name.startswith("no-") or following[0].text.startswith("-"):
        return 0
    return 0 if _looks_like_program(following[0].text) else 1
