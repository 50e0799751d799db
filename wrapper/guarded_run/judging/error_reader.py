"""Turns the lines that match rules, and Python's exceptions, into incidents."""

import re
from collections.abc import Hashable, Sequence

from msgspec import Struct, structs

from guarded_run.causes import Cause
from guarded_run.judging.incidents import EXCEPTION, Incident, Ledger, Strength
from guarded_run.reading.exits import cause_of_exit, exit_code_in
from guarded_run.reading.lines import text_of
from guarded_run.reading.origins import Origin, Speaker, complete, split_prefix, without_glued_text
from guarded_run.reading.rules import Hit, Mark, Rule, Rulebook, is_excepted, pattern
from guarded_run.reading.tracebacks import Traceback, Tracebacks, names_exception

_LONGEST_TEXT = 4000
_MOST_REMEMBERED = 40_000
_UNKNOWN_PREFIX = rb"^\s*(?:\[[\w:./-]{1,80}\] ?|[a-z][\w.-]{0,80}\d: ){0,2}"
_STRENGTHS = {
    "warning": Strength.WARNING,
    "error": Strength.PRINTED,
    "fatal": Strength.FATAL,
    "outside": Strength.FATAL,
}
_TORCHRUN_REPORT = Rule(name="torchrun-report", match="", role="consequence", level="fatal")


class Place(Struct, frozen=True, gc=False):
    source: Hashable
    origin: Origin
    line: int
    at: float


class ErrorReader:
    def __init__(self, rulebook: Rulebook) -> None:
        self._rulebook = rulebook
        self.ledger = Ledger()
        self.tracebacks = Tracebacks()
        self.identities: dict[Speaker, Speaker] = {}  # torchrun's report completes a local rank
        self._last_error: dict[Hashable, Incident] = {}
        self._report: dict[Hashable, dict[str, str]] = {}
        self._stopped_by_launcher: set[str] = set()

    def forget_unfinished(self) -> None:
        self._last_error.clear()
        self._stopped_by_launcher.clear()

    def follow(self, lines: bytes, first: Place) -> None:
        """Takes lines that no rule matches, while tracebacks are open."""
        number, source, tracebacks = first.line, first.source, self.tracebacks
        for raw in lines.splitlines(keepends=True):
            speaker, message = split_prefix(line := raw.rstrip(b"\r\n"))
            if traceback := tracebacks.follow((source, speaker), message):
                self._read(line, (), structs.replace(first, line=number), traceback)
            if not tracebacks.open:
                return
            number += raw[-1] == ord("\n")

    def read(self, line: bytes, hits: Sequence[Hit], place: Place) -> Incident | None:
        line = without_glued_text(line)
        speaker, message = split_prefix(line)
        traceback = self.tracebacks.follow((place.source, speaker), message) if self.tracebacks.open else None
        return self._read(line, hits, place, traceback)

    def _read(
        self, line: bytes, hits: Sequence[Hit], place: Place, traceback: Traceback | None
    ) -> Incident | None:
        speaker, message = split_prefix(line)
        who = (place.source, speaker)
        is_exception = traceback is not None
        for marked in hits:
            if isinstance(mark := marked.entry, Mark) and not is_excepted(mark, line):
                if mark.kind == "report":
                    return self._read_report(marked, line, who, place)
                if mark.name == "begins":
                    self.tracebacks.begin(who, message)
                elif mark.name == "exception":
                    is_exception |= names_exception(re.sub(_UNKNOWN_PREFIX, b"", message))
                elif mark.kind == "traceback":
                    self.tracebacks.announce(who, mark.name)
        hit = _first_rule(hits, line, traceback)
        rule = hit.entry if hit and isinstance(hit.entry, Rule) else EXCEPTION
        if (rule is EXCEPTION and not is_exception) or self._rulebook.is_noise(line, rule):
            return None
        groups = hit.pattern.groups(line) if hit else {}
        if hit and len(line) > _LONGEST_TEXT and (at := hit.pattern.start_in(line)) > _LONGEST_TEXT // 2:
            line = line[: len(line) - len(message)] + b"... " + line[at:]
        incident = _incident(rule, groups, line, place)
        incident.is_exception = is_exception
        if traceback is None:
            return self.ledger.add(incident)
        return self._end_traceback(incident, traceback, who, speaker)

    def _end_traceback(
        self, incident: Incident, traceback: Traceback, who: Hashable, speaker: Speaker
    ) -> Incident | None:
        incident.frames, incident.own_frame = tuple(traceback.frames), traceback.own_frame
        if traceback.ignored:
            if incident.rule is EXCEPTION or incident.rule.role != "cause":
                return None
            incident.strength = Strength.WARNING
        elif traceback.from_top:
            # PyTorch puts the rank before a traceback from its hook for uncaught errors.
            is_certain = speaker.rank is not None
            incident.strength = max(incident.strength, Strength.FATAL if is_certain else Strength.UNCAUGHT)
        else:
            incident.strength = max(incident.strength, Strength.PRINTED)
        earlier = self._last_error.get(who) if traceback.chained else None
        if earlier and (earlier.rule is EXCEPTION or "KeyboardInterrupt" in incident.message):
            self.ledger.withdraw(earlier)
        elif earlier:
            earlier.strength = max(earlier.strength, incident.strength)
            if incident.rule is EXCEPTION:
                return earlier  # a wrapper around it, or a handler that failed in turn
        if len(self._last_error) >= _MOST_REMEMBERED:
            self._last_error.clear()
        self._last_error[who] = standing = self.ledger.add(incident)
        return standing

    def _read_report(self, hit: Hit, line: bytes, who: Hashable, place: Place) -> Incident | None:
        """torchrun's closing report gives a failure's host, rank and exit code on a line each."""
        groups = hit.pattern.groups(line)
        if len(self._report) + len(self._stopped_by_launcher) >= _MOST_REMEMBERED:
            self._report.clear()
            self._stopped_by_launcher.clear()
        if hit.entry.name == "stopping":
            self._stopped_by_launcher.add(groups["pid"])
            return None
        self._report.setdefault(who, {}).update(groups)
        if "code" not in groups:
            return None
        groups = self._report.pop(who)
        if "rank" not in groups:
            return None
        incident = _incident(_TORCHRUN_REPORT, groups, line, place)
        known = incident.speaker
        if len(self.identities) < _MOST_REMEMBERED:
            prefix = complete(split_prefix(line)[0], b"", place.origin)
            self.identities.setdefault(prefix._replace(local_rank=known.local_rank), known)
        return None if groups["pid"] in self._stopped_by_launcher else self.ledger.add(incident)


def _first_rule(hits: Sequence[Hit], line: bytes, traceback: Traceback | None) -> Hit | None:
    for hit in hits:
        rule = hit.entry
        if not isinstance(rule, Rule) or is_excepted(rule, line):
            continue
        if not rule.within or (traceback and pattern(rule.within).occurs_in(b"\n".join(traceback.frames))):
            return hit
    return None


def _incident(rule: Rule, groups: dict[str, str], line: bytes, place: Place) -> Incident:
    speaker, message = split_prefix(line)
    speaker = complete(speaker, message, place.origin)
    is_from_rank = speaker.rank is not None or speaker.local_rank is not None
    speaker = _as_named(speaker, groups) if groups else speaker
    exit_code = exit_code_in(groups) if groups else None
    is_open = exit_code is not None and rule.cause is Cause.UNKNOWN
    return Incident(
        rule=rule,
        cause=cause_of_exit(exit_code or 1) if is_open else rule.cause,
        strength=_STRENGTHS[rule.level],
        text=_bounded(line),
        message=_bounded(message),
        source=place.source,
        line=place.line,
        at=place.at,
        speakers={speaker: None},
        named_host=speaker.host if "host" in groups else None,
        ends_job=bool(rule.launcher) and not is_from_rank,
        exit_code=exit_code if is_open else None,
    )


def _as_named(speaker: Speaker, groups: dict[str, str]) -> Speaker:
    """A line may be about another process than the one that printed it."""

    def number(name: str, otherwise: int | None) -> int | None:
        return int(groups[name]) if re.fullmatch(r"[0-9]{1,7}", groups.get(name, "")) else otherwise

    host = groups.get("host", "localhost")[:255]
    return speaker._replace(
        rank=number("rank", speaker.rank),
        local_rank=number("local_rank", speaker.local_rank),
        task=number("task", speaker.task),
        host=speaker.host if host == "localhost" else host,
    )


def _bounded(line: bytes) -> str:
    """Cut between words, as half of a secret would no longer be recognised as one."""
    return text_of(line if len(line) <= _LONGEST_TEXT else line[:_LONGEST_TEXT].rpartition(b" ")[0])
