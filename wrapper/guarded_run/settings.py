"""Every setting, with its default. Flags, variables and TOML keys all derive from this one class."""

import signal
from typing import Annotated, Any

from msgspec import Meta, Struct


class Settings(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """A `float` is a time in seconds. `metavar` names the flag's value; tables have no flag."""

    run_dir: Annotated[
        str | None, Meta(title="DIR", description="where the records go (default: guarded-runs/<id>)")
    ] = None
    observe: Annotated[bool, Meta(description="report every verdict; kill, restart and change nothing")] = (
        False
    )
    max_restarts: Annotated[int, Meta(title="N", ge=0, description="restarts in place after failures")] = 3
    max_requeues: Annotated[int, Meta(title="N", ge=0, description="requeues after failures")] = 2
    resumable: Annotated[
        bool, Meta(description="the command continues from its own checkpoint when run again")
    ] = False
    allow_tuning: Annotated[
        bool, Meta(description="also apply corrections that can change results slightly")
    ] = False
    stop_on_nan: Annotated[bool, Meta(description="stop when the loss stays NaN or infinite")] = False
    idle_limit: Annotated[
        float | None, Meta(title="T", description="how long ranks may wait idle, once steps have begun")
    ] = None
    stall_timeout: Annotated[
        float | None, Meta(title="T", description="a hard limit on time without progress (default: off)")
    ] = None
    walltime: Annotated[
        float | None, Meta(title="T", description="the time limit (default: the scheduler's)")
    ] = None
    cleanup_margin: Annotated[
        float | None,
        Meta(title="T", description="stop this long before the limit (default: a tenth of it, 30s to 10m)"),
    ] = None
    checkpoint_signal: Annotated[
        signal.Signals | None, Meta(title="SIG", description="asks the ranks to save before a planned stop")
    ] = None
    cleanup: Annotated[str | None, Meta(title="CMD", description="a shell command to run in the margin")] = (
        None
    )
    follow: Annotated[tuple[str, ...], Meta(title="GLOB", description="more files to tail")] = ()
    progress: Annotated[
        tuple[str, ...],
        Meta(title="REGEX", description="a custom progress line; groups: step, and maybe total, loss"),
    ] = ()
    notify: Annotated[tuple[str, ...], Meta(title="URL", description="an Apprise address to notify")] = ()
    notify_command: Annotated[
        str | None, Meta(title="CMD", description="a shell command that gets each notification on stdin")
    ] = None
    prometheus_file: Annotated[
        str | None, Meta(title="FILE", description="keep metrics in this Prometheus textfile")
    ] = None

    # Tables of a TOML file. The package that uses each one checks it.
    rules: tuple[dict[str, Any], ...] = ()
    profiles: tuple[dict[str, Any], ...] = ()
    corrections: tuple[dict[str, Any], ...] = ()
