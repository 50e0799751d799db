"""The rules: which lines matter, and what each one means. The built-in ones are in `data/`."""

from collections.abc import Iterator, Sequence
from functools import cache, cached_property
from pathlib import Path
from typing import Any, Literal, Self

import msgspec
from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.errors import UsageError
from guarded_run.reading.counters import SIGNS_OF_A_COUNTER
from guarded_run.reading.patterns import Pattern, PatternSet

MOST_USER_PATTERNS = 500
# Where two rules match a line, the earlier one wins.
_RULE_FILES = ("schedulers", "launchers", "gpus", "machine", "communication", "program")


class Rule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A consequence's `cause` stands only if nothing better is found."""

    match: str | tuple[str, ...]
    name: str = ""
    role: Literal["cause", "consequence", "noise"] = "cause"
    cause: Cause = Cause.UNKNOWN
    # warning: healthy jobs print it too; fatal: the process is lost; outside: the scheduler ended the job
    level: Literal["warning", "error", "fatal", "outside"] = "error"
    unless: str = ""
    within: str = ""  # one of the traceback's innermost frames must match
    launcher: str = ""  # it reports a rank's exit, and is ending the job
    advice: str = ""


class Mark(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A line that is no error. For a fact, `name` gets the group `value`, or else `value`."""

    kind: Literal[
        "fact", "counter", "checkpoint", "resume", "finished", "training", "prompt", "report", "traceback"
    ]
    match: str | tuple[str, ...]
    name: str = ""
    value: str = "1"
    unless: str = ""


class _File(Struct, forbid_unknown_fields=True):
    rules: tuple[Rule, ...] = ()
    marks: tuple[Mark, ...] = ()


class Hit(Struct, frozen=True):
    entry: Rule | Mark
    pattern: Pattern


class Index:
    """Finds the lines of a block that any of the entries match."""

    def __init__(self, entries: Sequence[Rule | Mark]) -> None:
        self.hits = [Hit(entry, Pattern(text)) for entry in entries for text in _patterns_of(entry)]
        self._set = PatternSet([hit.pattern.text for hit in self.hits])

    def matching(self, text: bytes) -> list[Hit]:
        return [self.hits[number] for number in sorted(self._set.matching(text))]


def _patterns_of(entry: Rule | Mark) -> tuple[str, ...]:
    return (entry.match,) if isinstance(entry.match, str) else entry.match


@cache
def pattern(text: str) -> Pattern:
    return Pattern(text)


def is_excepted(entry: Rule | Mark, line: bytes) -> bool:
    return bool(entry.unless) and pattern(entry.unless).occurs_in(line)


def _read(name: str) -> _File:
    return msgspec.toml.decode((Path(__file__).parent / "data" / f"{name}.toml").read_bytes(), type=_File)


@cache
def built_in_rules() -> tuple[Rule, ...]:
    return tuple(rule for name in _RULE_FILES for rule in _read(name).rules)


@cache
def _built_in_index() -> Index:
    return Index([Mark(kind="counter", match=SIGNS_OF_A_COUNTER), *_read("marks").marks, *built_in_rules()])


@cache
def _built_in_noise() -> Index:
    return Index(_read("noise").rules)


class Rulebook:
    def __init__(self, user_rules: Sequence[Rule] = (), progress: Sequence[Pattern] = ()) -> None:
        self._user_rules = tuple(user_rules)
        self.progress = tuple(progress)

    @classmethod
    def load(cls, user_rules: Sequence[dict[str, Any]] = (), progress: Sequence[str] = ()) -> Self:
        rules = [_user_rule(number, table) for number, table in enumerate(user_rules, 1)]
        if sum(len(_patterns_of(rule)) for rule in rules) + len(progress) > MOST_USER_PATTERNS:
            raise UsageError(f"too many patterns in rules and progress; the limit is {MOST_USER_PATTERNS}")
        book = cls(rules, [_progress_pattern(text) for text in progress])
        if rules:
            book._user_indexes  # noqa: B018 (patterns that are too large together must fail now)
        return book

    @cached_property
    def _user_indexes(self) -> tuple[Index, Index]:
        noise = [rule for rule in self._user_rules if rule.role == "noise"]
        return Index([rule for rule in self._user_rules if rule.role != "noise"]), Index(noise)

    def matching(self, block: bytes) -> list[Hit]:
        """The rules and marks that match somewhere in `block`, the user's first."""
        found = _built_in_index().matching(block)
        return self._user_indexes[0].matching(block) + found if self._user_rules else found

    def is_noise(self, line: bytes, rule: Rule | None) -> bool:
        """Whether `line` means nothing, although `rule` matched. Built-in noise never mutes a user's rule."""
        return any(not is_excepted(hit.entry, line) for hit in self._noise(line, rule))

    def _noise(self, line: bytes, rule: Rule | None) -> Iterator[Hit]:
        if self._user_rules:
            yield from self._user_indexes[1].matching(line)
        if not any(rule is own for own in self._user_rules):
            yield from _built_in_noise().matching(line)


def _user_rule(number: int, table: dict[str, Any]) -> Rule:
    where = f"rule {table.get('name') or number}"
    choices = {
        "cause": [cause.value for cause in Cause if cause is not Cause.NONE],
        "role": ["cause", "consequence", "noise"],
        "level": ["warning", "error", "fatal", "outside"],
    }
    keys = [key for key in Rule.__struct_fields__ if key != "launcher"]
    for key, value in table.items():
        if key not in keys:
            raise UsageError(f"{where}: unknown key {key!r}; the keys are {', '.join(keys)}")
        if key in choices and value not in choices[key]:
            raise UsageError(f"{where}: unknown {key} {value!r}; choose from {', '.join(choices[key])}")
    if table.get("role", "cause") == "cause" and "cause" not in table:
        raise UsageError(f'{where}: give it a cause ({", ".join(choices["cause"])}) or role = "noise"')
    try:
        rule = msgspec.convert({"name": f"user-{number}", **table}, Rule)
    except msgspec.ValidationError as error:
        raise UsageError(f"{where}: {error}") from None
    if not _patterns_of(rule):
        raise UsageError(f"{where}: match is an empty list; give a pattern, or a list of patterns")
    for text in (*_patterns_of(rule), *filter(None, (rule.unless, rule.within))):
        Pattern(text).check(where)
    return rule


def _progress_pattern(text: str) -> Pattern:
    checked = Pattern(text)
    checked.check("progress")
    if unknown := set(checked.names) - {"step", "total", "loss"}:
        raise UsageError(f"progress: unknown group {min(unknown)!r}; the groups are step, total and loss")
    return checked
