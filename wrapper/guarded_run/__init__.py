"""A supervisor for distributed training jobs."""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from guarded_run.api import run, run_async
    from guarded_run.causes import Cause
    from guarded_run.checkpointables import GuardedCommand, GuardedFunction
    from guarded_run.errors import UsageError
    from guarded_run.summary import Summary

__all__ = ["Cause", "GuardedCommand", "GuardedFunction", "Summary", "UsageError", "run", "run_async"]

# Imported on first use: the command line needs none of them, and submitit is slow to load.
_HOMES = {
    "Cause": "causes",
    "GuardedCommand": "checkpointables",
    "GuardedFunction": "checkpointables",
    "Summary": "summary",
    "UsageError": "errors",
    "run": "api",
    "run_async": "api",
}


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"guarded_run has no {name!r}; it has {', '.join(__all__)}")
    return getattr(importlib.import_module(f"guarded_run.{_HOMES[name]}"), name)
