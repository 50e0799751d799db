"""The errors that a job has printed and not yet outlived, with equal ones grouped."""

import re
from collections import deque
from collections.abc import Hashable
from enum import IntEnum
from functools import lru_cache

from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.reading.forms import Kind
from guarded_run.reading.origins import Speaker
from guarded_run.reading.rules import Rule

_MOST_FOR_A_RULE = 12
_MOST_SPEAKERS = 100_000
_SETTLED = 2.0  # seconds; a step printed sooner than this may have been done before the error
_LATEST_FILE = 12.0  # seconds by which a tailed file may lag behind the pipes
_ALIKE = 48  # characters of a signature; the rest may quote the data that failed

EXCEPTION = Rule(name="exception", match="", cause=Cause.USER_ERROR)


class Strength(IntEnum):
    """Also the number of advances that it takes to outlive the error."""

    WARNING = 0
    PRINTED = 1
    UNCAUGHT = 2  # by the look of its traceback
    FATAL = 3


class Incident(Struct, kw_only=True, eq=False):
    rule: Rule
    cause: Cause
    strength: Strength
    text: str  # the whole line
    message: str  # without its prefix
    source: Hashable
    line: int
    at: float
    speakers: dict[Speaker, None]  # in order of appearance
    count: int = 1
    last_line: int = 0
    frames: tuple[bytes, ...] = ()
    own_frame: bytes = b""
    is_exception: bool = False
    exit_code: int | None = None  # as a shell's, when this is a report of a process's end
    named_host: str | None = None  # the host that the line is about, which need not have printed it
    ends_job: bool = False  # the launcher itself says so, and not a rank that quotes one
    advances: int = 0  # since it was printed
    elsewhere_since: float | None = None  # when another source first advanced after it
    signature: str = ""

    @property
    def speaker(self) -> Speaker:
        return next(iter(self.speakers))


def signature_of(rule: Rule, message: str, exit_code: int | None) -> str:
    return f"{rule.name}: {_steady(message[:300]) if exit_code is None else f'exit {exit_code}'}"


@lru_cache(maxsize=64)
def _steady(message: str) -> str:
    """Without what differs between two ranks, or two attempts, that meet one error."""
    text = re.sub(r"0x[0-9a-fA-F]+|\b[0-9a-f]{8,}\b|\d+(?:\.\d+)?(?: ?[KMGT]iB)?", "#", message)
    return re.sub(r"^\[[EWF]#[^\]]*\] |^[\w.#-]+:#:# |(?<=/tmp)\w+", "", text)[:160]


def _may_be_backlog(incident: Incident, source: Hashable, now: float) -> bool:
    """Steps from before the error may arrive after it by another way, but then all at once."""
    if incident.source == source or now - incident.at > _LATEST_FILE:
        return False
    if incident.elsewhere_since is None:
        incident.elsewhere_since = now
    return now - incident.elsewhere_since <= _SETTLED


class Ledger:
    def __init__(self) -> None:
        self._live: dict[str, Incident] = {}
        self._for_rule: dict[str, int] = {}
        self._speakers = 0
        self._survived: deque[str] = deque(maxlen=64)  # signatures
        self.is_closed = False
        self.outlived: deque[Incident] = deque(maxlen=8)

    def __len__(self) -> int:
        return len(self._live)

    @property
    def live(self) -> list[Incident]:
        return list(self._live.values())

    def add(self, new: Incident) -> Incident:
        """Returns the incident that stands for `new` from now on."""
        if self.is_closed and new.rule.level != "outside":
            return new
        new.signature = signature_of(new.rule, new.message, new.exit_code)
        if new.strength is Strength.PRINTED and new.signature[:_ALIKE] in self._survived:
            new.strength = Strength.WARNING  # this job is known to go on after it
        old = self._live.get(new.signature)
        if old and (old.advances or old.strength < new.strength):
            self._remove(old)
            old = None
        if old:
            old.count += 1
            if old.source == new.source:
                old.last_line = new.line
            if self._speakers < _MOST_SPEAKERS and new.speaker not in old.speakers:
                old.speakers[new.speaker] = None
                self._speakers += 1
            return old
        if self._for_rule.get(new.rule.name, 0) >= _MOST_FOR_A_RULE:
            # The first ones hold the cause, unless a firmer one follows.
            alike = [incident for incident in self._live.values() if incident.rule.name == new.rule.name]
            self._remove(min(reversed(alike), key=lambda incident: incident.strength))
        new.last_line = new.line
        self._live[new.signature] = new
        self._for_rule[new.rule.name] = self._for_rule.get(new.rule.name, 0) + 1
        self._speakers += 1
        return new

    def withdraw(self, incident: Incident) -> None:
        """One of its occurrences was only the first link of a chain."""
        incident.count -= 1
        if incident.count <= 0 and self._live.get(incident.signature) is incident:
            self._remove(incident)

    def advance(self, kind: Kind, source: Hashable, now: float) -> None:
        for incident in self.live if not self.is_closed else ():
            # Of two files that are read one after the other, neither is the later one.
            if incident.source != source and now <= incident.at:
                continue
            # Other ranks go on loading or evaluating after one has died.
            if incident.strength >= Strength.UNCAUGHT and kind is Kind.CHORE:
                continue
            if incident.strength is Strength.FATAL and kind is Kind.EVALUATION:
                continue
            if incident.strength >= Strength.UNCAUGHT and _may_be_backlog(incident, source, now):
                continue
            incident.advances += 1
            is_settled = incident.strength < Strength.FATAL and now - incident.at > _SETTLED
            if is_settled or incident.advances >= incident.strength:
                self._outlive(incident)
        for incident in self.outlived:
            incident.advances += 1

    def finish(self) -> bool:
        """Whether to believe that training is complete: job scripts say so after a crash too."""
        if any(incident.strength >= Strength.UNCAUGHT and not incident.advances for incident in self.live):
            return False
        for incident in self.live if not self.is_closed else ():
            if incident.strength < Strength.FATAL:
                self._outlive(incident)
        return True

    def _outlive(self, incident: Incident) -> None:
        self._remove(incident)
        if incident.strength >= Strength.PRINTED:
            self.outlived.append(incident)
        if incident.strength is Strength.PRINTED:
            self._survived.append(incident.signature[:_ALIKE])

    def _remove(self, incident: Incident) -> None:
        del self._live[incident.signature]
        self._for_rule[incident.rule.name] -= 1
        self._speakers -= len(incident.speakers)
