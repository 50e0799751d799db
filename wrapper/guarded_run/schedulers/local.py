"""No scheduler: the deadline is `--walltime`, and whoever started the guard decides what follows it."""

from collections.abc import Sequence
from pathlib import Path

from guarded_run.causes import Cause
from guarded_run.errors import EXIT_RUN_AGAIN
from guarded_run.schedulers.protocol import Allocation, Changes, Interruption, Requeued, Scheduler


class Local(Scheduler):
    name = "local"
    job_id: str | None = None

    def run_id(self) -> str | None:
        return None

    def allocation(self) -> Allocation:
        return Allocation()

    def why_signalled(self) -> Interruption:
        return Interruption(Cause.CANCELLED)

    def requeue_obstacle(self, run_dir: Path, cause: Cause, changes: Changes) -> str | None:
        return "there is no scheduler to requeue with"

    def requeue(self, run_dir: Path, cause: Cause, changes: Changes) -> Requeued:
        return Requeued(exit_code=EXIT_RUN_AGAIN)

    def on_every_node(self, argv: Sequence[str]) -> list[str] | None:
        return None
