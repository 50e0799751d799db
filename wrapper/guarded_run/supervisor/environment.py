"""The job's environment."""

from collections.abc import Mapping
from pathlib import Path

from guarded_run.commands.launch import Launch
from guarded_run.probing.job_environment import additions
from guarded_run.process.job import original_environment

# Meant for the guard alone.
_WITHHELD = (
    *(f"GUARDED_RUN_{name}" for name in ("RUN_DIR", "NOTIFY", "CONTINUES", "MAILBOX")),
    *("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"),
)


def job_environment(launch: Launch, variables: Mapping[str, str], run_dir: Path) -> dict[str, str]:
    environ = {"PYTHONUNBUFFERED": "1", **original_environment()}
    changed = {**environ, **launch.env, **dict.fromkeys(_WITHHELD), **variables}
    environ = {name: value for name, value in changed.items() if value is not None}
    return environ | additions(environ, run_dir)
