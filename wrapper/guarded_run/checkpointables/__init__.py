"""Guarded jobs for submitit."""

from guarded_run.checkpointables.callables import GuardedCommand, GuardedFunction
from guarded_run.checkpointables.task import GuardedJobError

__all__ = ["GuardedCommand", "GuardedFunction", "GuardedJobError"]
