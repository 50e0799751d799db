"""Where things are kept outside a run folder."""

import os
from pathlib import Path

RUNS_FOLDER = "guarded-runs"


def user_config_dir() -> Path:
    return Path(os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config"), "guarded-run")


def user_state_dir() -> Path:
    """Holds the bad-node lists and the daemon's registry. Whoever writes there creates it."""
    return Path(os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state"), "guarded-run")
