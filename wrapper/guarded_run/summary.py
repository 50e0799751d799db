"""The history of a run, as `summary.json` holds it. Times are seconds since the epoch."""

from typing import Literal

from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.commands.launch import Correction
from guarded_run.judging.findings import Evidence, Group
from guarded_run.judging.verdicts import Verdict

FORMAT = 1

Outcome = Literal["running", "succeeded", "failed", "stopped", "requeued", "cancelled"]
Action = Literal["finish", "restart", "requeue", "stop"]


class Attempt(Struct, kw_only=True):
    number: int
    command: list[str]
    cause: Cause = Cause.NONE
    rank: int | None = None
    host: str | None = None
    last_step: int | None = None
    evidence: list[Evidence] = []
    corrections: list[Correction] = []  # made in answer to this attempt's end

    headline: str = ""
    signature: str = ""
    advice: list[str] = []
    errors: list[Group] = []
    stacks: list[Group] = []
    exit_code: int | None = None
    ended_by: Literal["job", "guard", "signal", "lost"] | None = None  # None while it runs
    action: Action | None = None
    reason: str = ""  # for the action

    job_id: str | None = None
    world_size: int | None = None
    started_at: float = 0.0
    first_step_at: float | None = None
    last_step_at: float | None = None
    stepped_for: float | None = None  # from the first step to the last, on a clock that cannot be set
    ended_at: float | None = None
    first_step: int | None = None
    total_steps: int | None = None
    global_steps: bool = False  # the counter does not start over each epoch
    loss: float | None = None
    rate: float | None = None
    checkpointed: bool = False  # a checkpoint was saved during this attempt
    checkpoint_step: int | None = None
    resumed: bool = False  # seen to continue from a checkpoint
    said_resumed: bool = False  # its output claims so, without naming a step
    in_startup: bool = False  # the ranks were seen never to have got past start-up


class Guard(Struct, frozen=True):
    """The process that keeps the summary current."""

    host: str
    pid: int
    started_at: float  # tells a recycled pid from ours
    pid_space: str = ""  # a container can share its host's name, but not its pids


class Summary(Struct, kw_only=True):
    format: int = FORMAT
    outcome: Outcome = "running"
    exit_code: int | None = None
    attempts: list[Attempt] = []

    run_id: str = ""
    run_dir: str = ""
    scheduler: str = "local"
    guard: Guard | None = None
    updated_at: float = 0.0  # at least every HEARTBEAT seconds while the guard lives
    deadline: float | None = None
    verdict: Verdict | None = None  # the present one, while it runs
    notes: list[str] = []
    next_command: str | None = None  # shell text: the corrected command that worked, or the one to try

    @property
    def cause(self) -> Cause:
        """Why the last attempt ended."""
        return self.attempts[-1].cause if self.attempts else Cause.NONE


HEARTBEAT = 30.0
