"""What the deciding guard and the other nodes tell each other. Each message is its writer's whole state."""

from typing import Literal

from msgspec import Struct

from guarded_run.commands.launch import LaunchHistory
from guarded_run.judging.samples import NodeSample
from guarded_run.process.grace import FAILED, Grace
from guarded_run.reading.origins import Origin

Kind = Literal["ping", "sample", "signal", "await_saves", "wind_down", "sweep", "fault"]


class Request(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """The arguments of one of `ThisNode`'s methods. Each serial number is carried out once."""

    serial: int = 0
    signal: int = 0
    only_if_caught: bool = False
    at: float = 0.0  # seconds since the epoch
    grace: Grace = FAILED
    expected_gpus: int | None = None


class Answer(Struct, frozen=True, omit_defaults=True):
    serial: int
    yes: bool = False
    sample: NodeSample | None = None
    fault: str | None = None


class Start(Struct, frozen=True, kw_only=True):
    count: int  # of the launches since these guards started
    variables: dict[str, str]
    history: LaunchHistory | None = None


class Orders(Struct, frozen=True, kw_only=True, omit_defaults=True):
    beat: int = 0
    start: Start | None = None
    requests: dict[Kind, Request] = {}
    one_job: bool = False  # until then, nobody obeys
    members: str = ""  # what the names of those in office start with
    exit_code: int | None = None  # the run is over


class Report(Struct, frozen=True, kw_only=True, omit_defaults=True):
    beat: int = 0
    host: str
    answers: dict[Kind, Answer] = {}
    # The rest is a following guard's.
    origin: Origin = Origin()
    count: int = 0  # the `Start` that `exit_code` belongs to
    exit_code: int | None = None
    signalled: bool = False
    connections: tuple[str, ...] = ()
    left: bool = False
