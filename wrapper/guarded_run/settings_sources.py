"""Gathers the settings: flags beat variables, then the project's file, the user's, the site's."""

import contextlib
import difflib
import os
import signal
import types
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any, NamedTuple, get_args, get_origin

import msgspec

from guarded_run.durations import parse_duration
from guarded_run.errors import UsageError
from guarded_run.locations import user_config_dir
from guarded_run.settings import Settings

PREFIX = "GUARDED_RUN_"
FILE_NAME = "guarded-run.toml"
SITE_FILE = Path("/etc/guarded-run", FILE_NAME)
TABLES = ("rules", "profiles", "corrections")
_LARGEST_FILE = 1 << 20
_SET_FOR_THE_JOB = frozenset({"ATTEMPT", "DEADLINE", "DIR", "TAG"})
_SWITCH = dict.fromkeys(("1", "true", "yes", "on"), True) | dict.fromkeys(("0", "false", "no", "off"), False)


class Field(NamedTuple):
    kind: Any  # bool, int, float, str, Signals or tuple
    metavar: str | None = None
    description: str | None = None


@cache
def fields() -> dict[str, Field]:
    found = dict.fromkeys(TABLES, Field(tuple))
    for name, annotation in Settings.__annotations__.items():
        if name not in TABLES:
            kind, meta = get_args(annotation)
            kind = get_args(kind)[0] if isinstance(kind, types.UnionType) else get_origin(kind) or kind
            found[name] = Field(kind, meta.title, meta.description)
    return found


def load_settings(
    flags: Mapping[str, object] | None = None,
    config: str | None = None,
    environ: Mapping[str, str] = os.environ,
) -> Settings:
    """Tables add up over the files, the stronger file's first. Any other value replaces a weaker one."""
    config = config or environ.get(f"{PREFIX}CONFIG")
    site = environ.get(f"{PREFIX}SITE_CONFIG")
    sources = [
        (str(path), _read_file(path))
        for path, is_named in (
            (Path(site or SITE_FILE), site),
            (user_config_dir() / FILE_NAME, False),
            (Path(FILE_NAME), False),
            *([(Path(config), True)] if config else []),
        )
        if is_named or os.path.exists(path)
    ]
    values: dict[str, Any] = {}
    for where, key, value in (
        *((f"{path}: {key}", key, value) for path, table in sources for key, value in table.items()),
        *_variables(environ),
        *(
            (f"--{key.replace('_', '-')}", key, value)
            for key, value in (flags or {}).items()
            if value is not None
        ),
    ):
        name = key.replace("-", "_")
        try:
            value = _convert(name, value)
        except (UsageError, msgspec.ValidationError) as error:
            raise UsageError(f"{where}: {error}") from None
        if name in TABLES:
            value = (*value, *(table for table in values.get(name, ()) if table not in value))
        values[name] = value
    settings = Settings(**values)
    if settings.walltime and (settings.cleanup_margin or 0) >= settings.walltime:
        raise UsageError("--cleanup-margin must be shorter than --walltime")
    return settings


def _read_file(path: Path) -> dict[str, Any]:
    import tomllib

    try:
        with path.open("rb") as file:
            content = file.read(_LARGEST_FILE + 1)
        if len(content) > _LARGEST_FILE:
            raise UsageError(f"{path}: a settings file may have at most 1 MiB")
        return tomllib.loads(content.decode("utf-8-sig"))
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise UsageError(f"{path}: not UTF-8 text; save it as UTF-8") from None
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise UsageError(f"{path}: not valid TOML: {error}") from None


def _variables(environ: Mapping[str, str]) -> Iterator[tuple[str, str, str]]:
    names = [name.upper() for name in fields() if name not in TABLES]
    for variable, value in environ.items():
        key = variable.removeprefix(PREFIX)
        if key == variable or not value or key in _SET_FOR_THE_JOB:
            continue
        if key in names:
            yield variable, key.lower(), value
        elif close := difflib.get_close_matches(key, names, 1, 0.75):
            raise UsageError(f"{variable}: unknown setting; did you mean {PREFIX}{close[0]}?")


def _convert(name: str, value: Any) -> Any:
    if name not in fields():
        close = "".join(f"did you mean {match}? " for match in difflib.get_close_matches(name, fields(), 1))
        raise UsageError(f"unknown setting; {close}valid: {', '.join(sorted(fields()))}")
    kind = fields()[name].kind
    if isinstance(value, os.PathLike):
        value = os.fspath(value)
    if kind is float:
        value = parse_duration(str(value)) if not isinstance(value, int | float) else value
        if not 0 < value < 1e9:
            raise UsageError("a time must be above zero, like 90s, 10m or 2h")
    elif kind is signal.Signals:
        value = _signal_named(value)
    elif kind is tuple and isinstance(value, str):
        value = (value,)
    elif kind is bool and isinstance(value, str):
        if (value := _SWITCH.get(value.strip().lower())) is None:
            raise UsageError(f"valid: {', '.join(_SWITCH)}")
    elif kind is int and not (str(value).strip().isdecimal() and len(str(value)) < 10):
        raise UsageError(f"{value!r} is not a count; write a whole number, 0 or more")
    return msgspec.convert(int(value) if kind is int else value, Settings.__annotations__[name])


def _signal_named(value: object) -> signal.Signals:
    name = str(value).strip().upper().removeprefix("SIG")
    with contextlib.suppress(KeyError, ValueError):
        found = signal.Signals(int(name)) if name.isdecimal() else signal.Signals[f"SIG{name}"]
        if found not in (signal.SIGKILL, signal.SIGSTOP):
            return found
    raise UsageError(f"{value!r} is not a signal that a rank can catch; try USR1, USR2, TERM, INT or HUP")
