"""Loads the profiles and corrections that are written as TOML tables, built in or by the user."""

import tomllib
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from guarded_run.errors import UsageError

_Table = TypeVar("_Table", bound=msgspec.Struct)


def built_in(name: str) -> dict[str, Any]:
    return tomllib.loads(Path(__file__).with_name(f"{name}.toml").read_text(encoding="utf-8"))


def checked(table: Mapping[str, Any], kind: type[_Table], heading: str) -> _Table:
    try:
        return msgspec.convert(table, kind)
    except msgspec.ValidationError as error:
        keys = ", ".join(kind.__struct_fields__)
        raise UsageError(f"[[{heading}]] {table.get('name', '')!r}: {error}; the keys are {keys}") from None
