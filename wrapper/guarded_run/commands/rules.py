"""Corrections that are written as data: a cause, a condition, and the variables and arguments to set."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.commands.launch import Edit
from guarded_run.commands.tables import built_in, checked
from guarded_run.errors import UsageError
from guarded_run.judging.findings import Diagnosis


class Rule(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    name: str
    cause: str | tuple[str, ...]
    reason: str = "a correction from the settings"
    when: dict[str, str] = {}  # facts; "" is one that is absent
    matches: str | None = None  # a pattern that the evidence contains
    variables: dict[str, str | int] = {}
    unset: tuple[str, ...] = ()
    arguments: dict[str, str | int | float | bool] = {}
    tuning: bool = False

    @property
    def causes(self) -> tuple[str, ...]:
        return (self.cause,) if isinstance(self.cause, str) else self.cause

    def applies(self, diagnosis: Diagnosis, facts: Mapping[str, str]) -> bool:
        if diagnosis.cause not in self.causes or any(facts.get(k, "") != v for k, v in self.when.items()):
            return False
        texts = [diagnosis.headline, *(evidence.text for evidence in diagnosis.evidence)]
        return self.matches is None or any(map(_compiled(self).search, texts))

    def edits(self, variables: Mapping[str, str], folders: Mapping[str, str]) -> list[Edit]:
        """Without what is so already."""
        wanted = {name: _filled(str(value), folders) for name, value in self.variables.items()}
        return [
            *(
                Edit("variable", name, value)
                for name, value in wanted.items()
                if variables.get(name) != value
            ),
            *(Edit("variable", name, None) for name in self.unset if name in variables),
            *(Edit("option", name, _argument(name, value)) for name, value in self.arguments.items()),
        ]


def user_rules(tables: Sequence[Mapping[str, Any]]) -> tuple[Rule, ...]:
    rules = tuple(checked(table, Rule, "corrections") for table in tables)
    for rule in rules:
        heading = f"[[corrections]] {rule.name!r}"
        if unknown := [cause for cause in rule.causes if cause not in tuple(Cause)]:
            raise UsageError(f"{heading}: {unknown[0]!r} is not a cause; the causes are {', '.join(Cause)}")
        if not (rule.variables or rule.unset or rule.arguments):
            raise UsageError(f"{heading} changes nothing; give it variables, unset or arguments")
        if bad := [
            name for name in (*rule.variables, *rule.unset) if not re.fullmatch(r"(?a)[^\W\d]\w*", name)
        ]:
            raise UsageError(f"{heading}: {bad[0]!r} is not a variable's name; use letters, digits and _")
        if rule.matches is not None:
            _compiled(rule)
    return rules


def built_in_rules() -> tuple[Rule, ...]:
    return tuple(checked(table, Rule, "corrections") for table in built_in("corrections")["corrections"])


def _compiled(rule: Rule) -> Any:
    import re2

    options = re2.Options()
    options.log_errors = False
    try:
        return re2.compile(rule.matches, options)
    except re2.error as error:
        raise UsageError(f"[[corrections]] {rule.name!r}: matches is not an RE2 pattern: {error}") from None


def _filled(text: str, folders: Mapping[str, str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda field: folders.get(field[1], field[0]), text)


def _argument(name: str, value: str | float | bool) -> str | None:
    """`"--flag" = true` is an option with no value."""
    return None if value is True and name.startswith("-") else str(value)
