"""A program's JSON, TOML or YAML settings, read as if they were options."""

import json
import tomllib
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any

from guarded_run.commands.command import Files
from guarded_run.commands.options import key_of
from guarded_run.commands.words import UNKNOWN, number

_MOST_KEYS = 5000  # YAML aliases can describe far more than they spell out
_DEEPEST_KEY = 6


def read_config(path: str | None, files: Files) -> dict[str, str] | None:
    """Values by dotted key. None where the file cannot be read."""
    tree = _load(path, files) if path else None
    return None if tree is None else dict(islice(_flattened(tree, ""), _MOST_KEYS))


def changed_config(path: str, files: Files, changes: Mapping[str, str]) -> str | None:
    """The text of a JSON or YAML file with some dotted keys set."""
    tree = _load(path, files)
    if tree is None or path.endswith(".toml"):
        return None
    for key, value in changes.items():
        *parents, last = key.split(".")
        table = tree
        for parent in parents:
            if not isinstance(table.get(parent), dict):
                table[parent] = {}
            table = table[parent]
        table[last] = value if number(value) is None else number(value)
    if path.endswith(".json"):
        return json.dumps(tree, indent=2)
    import yaml

    return yaml.safe_dump(tree, sort_keys=False)


def _load(path: str, files: Files) -> dict[str, Any] | None:
    text = files.text(path)
    if text is None:
        return None
    try:
        if path.endswith((".json", ".toml")):
            tree = json.loads(text) if path.endswith(".json") else tomllib.loads(text)
        else:
            tree = _load_yaml(text)
    except (ValueError, RecursionError):
        return None
    return tree if isinstance(tree, dict) else None


def _load_yaml(text: str) -> object:
    import yaml

    try:
        return yaml.safe_load(text)
    except yaml.YAMLError:
        return None


def _flattened(tree: dict[str, Any], prefix: str) -> Iterator[tuple[str, str]]:
    for name, value in tree.items():
        key = prefix + key_of(str(name))
        if isinstance(value, dict) and key.count(".") < _DEEPEST_KEY:
            yield key, UNKNOWN
            yield from _flattened(value, f"{key}.")
        elif value is not None:
            is_plain = isinstance(value, str | int | float) and "${" not in str(value)
            yield key, str(value) if is_plain else UNKNOWN
