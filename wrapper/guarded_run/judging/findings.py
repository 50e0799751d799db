"""What an attempt's output says: its progress, and why it ended."""

from msgspec import Struct

from guarded_run.causes import Cause


class Evidence(Struct, frozen=True):
    line: int | None
    text: str
    source: str | None = None  # the file or stream that `line` counts in


class Group(Struct, frozen=True):
    """Ranks with an equal error or stack. `ranks` holds those whose number is known."""

    count: int
    ranks: tuple[int, ...]
    headline: str
    lines: tuple[str, ...] = ()


class Diagnosis(Struct, frozen=True, kw_only=True):
    cause: Cause
    headline: str = ""  # one line: what happened
    rank: int | None = None
    host: str | None = None
    last_step: int | None = None
    evidence: tuple[Evidence, ...] = ()
    advice: tuple[str, ...] = ()
    groups: tuple[Group, ...] = ()
    rule: str | None = None  # the name of the rule that decided
    signature: str = ""  # equal when the same error recurs; free of pids, times and addresses
    facts: dict[str, str] = {}  # what corrections depend on, such as the transport that NCCL chose


class Progress(Struct, kw_only=True):
    """Times are on the clock of whoever feeds the account."""

    has_counter: bool = False  # any training or evaluation counter was seen, even at 0
    advanced_at: float | None = None  # when any such counter last advanced
    first_step: int | None = None  # of the training counter, as are the fields below
    step: int | None = None
    total: int | None = None
    is_global: bool = False  # it counts over the whole run, and does not start over each epoch
    first_step_at: float | None = None
    last_step_at: float | None = None
    loss: float | None = None
    rate: float | None = None  # steps a second
    non_finite_losses: int = 0  # in a row
    resumed_from: int | None = None  # the step at which the job said that it continues
    says_resumed: bool = False  # the job said that it continues, but not at which step
    checkpoints: int = 0  # saves that the job announced
    checkpoint_step: int | None = None
    checkpoint_at: float | None = None
    finished: bool = False  # the job said that training is complete


class Alarm(Struct, frozen=True):
    """An error that may be fatal. It lapses when the job makes progress afterwards."""

    at: float
    cause: Cause
    text: str
    rank: int | None = None
    host: str | None = None
    uncaught: bool = False  # printed as an interpreter prints an error that ends its main thread
    death: bool = False  # the launcher says that a rank died and that it is ending the job
    launcher: str | None = None  # which one says so: torchrun, deepspeed, openmpi or mpich


class Signs(Struct, frozen=True, kw_only=True):
    """What the stall judge needs of the output."""

    has_counter: bool = False
    steps_begun: bool = False
    several_steps: bool = False  # the training counter has shown two values
    advanced_at: float | None = None
    finished: bool = False
    at_prompt: bool = False  # the output ends in a debugger's prompt
    world_size: int | None = None
    alarms: tuple[Alarm, ...] = ()  # the first few, oldest first
