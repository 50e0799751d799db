"""A framework's option names, as data."""

from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from guarded_run.commands.tables import built_in, checked
from guarded_run.errors import UsageError

Names = tuple[str, ...]
_NOT_INHERITED = ("programs", "marks", "uses")


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """docs/corrections.md explains the keys, and the three ways to write a name."""

    name: str
    extends: str | None = None

    programs: Names = ()
    marks: Names = ()
    uses: Names = ()

    config: Names = ()
    config_only: bool = False
    defaults: dict[str, str] = {}

    language_model: bool = False
    micro_batch: Names = ()
    accumulation: Names = ()
    global_batch: Names = ()
    also_halve: Names = ()
    also_double: Names = ()
    model_parallel: Names = ()
    batch_obstacles: Names = ()
    counts_micro_batches: bool = False

    output: Names = ()
    default_output: str | None = None
    checkpoints: Names = ()
    complete: Names = ()
    run_folders: Names = ()
    resume: str | None = None
    resume_value: str = "{checkpoint}"
    latest: Names = ()
    likely_resume: str | None = None
    resumes_if: Names = ()
    resume_obstacles: Names = ()


def load_profiles(user_tables: Sequence[Mapping[str, Any]] = ()) -> tuple[Profile, ...]:
    """In the order in which they are tried: the user's, then the built-in ones from the last written."""
    tables: dict[str, dict[str, Any]] = {}
    profiles = []
    for table in (*built_in("profiles")["profiles"], *reversed(user_tables)):
        own = checked(table, Profile, "profiles")
        if own.extends and own.extends not in tables:
            raise UsageError(
                f"[[profiles]] {own.name!r} extends {own.extends!r}; the profiles are {', '.join(tables)}"
            )
        if not (own.programs or own.marks or own.uses):
            raise UsageError(f"[[profiles]] {own.name!r} matches nothing; give it programs, marks or uses")
        inherited = tables.get(own.extends or "", {})
        tables[own.name] = {key: value for key, value in inherited.items() if key not in _NOT_INHERITED}
        tables[own.name] |= table
        profiles.append(checked(tables[own.name], Profile, "profiles"))
    return tuple(reversed(profiles))
