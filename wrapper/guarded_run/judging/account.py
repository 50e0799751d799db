"""One attempt's output, read as it comes: its progress, its alarms and in the end its diagnosis."""

from collections.abc import Hashable, Sequence
from itertools import chain, islice

from msgspec import structs

from guarded_run.judging.case import Case
from guarded_run.judging.diagnosis import diagnose
from guarded_run.judging.error_reader import ErrorReader, Place
from guarded_run.judging.findings import Alarm, Diagnosis, Evidence, Progress, Signs
from guarded_run.judging.incidents import Incident, Strength
from guarded_run.judging.progress import ProgressTracker
from guarded_run.judging.verdicts import Verdict
from guarded_run.reading.announcements import path_in, step_in
from guarded_run.reading.counters import CounterReader
from guarded_run.reading.forms import Kind
from guarded_run.reading.lines import LineBuffer, text_of
from guarded_run.reading.origins import Layout, Origin, global_rank
from guarded_run.reading.rules import Hit, Mark, Rule, Rulebook, is_excepted
from guarded_run.reading.scanner import Scan

_ALARMS = 6
_REST = 0.1  # seconds; an unfinished line that is younger may be half written
_ENDING = 2048  # bytes kept of the last lines
# Every counter line is read, up to these allowances. In a flood beyond them, only the newest ones are.
_LINES_AT_ONCE = 10_000
_LINES_A_SECOND = 500
_ANYWHERE = Origin()
_UNDECLARED = Layout()


class _Source:
    __slots__ = ("buffer", "lines", "origin")

    def __init__(self, origin: Origin) -> None:
        self.buffer = LineBuffer()
        self.lines = 0  # that have ended
        self.origin = origin


class Account:
    def __init__(self, rulebook: Rulebook, layout: Layout = _UNDECLARED, *, is_live: bool = True) -> None:
        """Saves and prompts matter only while a job `is_live`."""
        self._skipped = {"counter"} if is_live else {"counter", "checkpoint", "resume", "prompt"}
        self.facts: dict[str, str] = {}
        self._rulebook = rulebook
        self._declared = layout
        self._sources: dict[Hashable, _Source] = {}
        self._resting: dict[Hashable, float] = {}
        self._counters = CounterReader(rulebook.progress)
        self._tracker = ProgressTracker()
        self._errors = ErrorReader(rulebook)
        self._at_prompt = False
        self._allowance, self._allowance_at = float(_LINES_AT_ONCE), 0.0
        self._ending: tuple[Hashable, bytes, int] = (None, b"", 0)
        self._is_stopping = False

    @property
    def progress(self) -> Progress:
        return self._tracker.progress

    def feed(self, source: Hashable, data: bytes, now: float, origin: Origin = _ANYWHERE) -> None:
        state = self._sources.get(source) or self._sources.setdefault(source, _Source(origin))
        earned = max(0.0, now - self._allowance_at) * _LINES_A_SECOND
        self._allowance, self._allowance_at = min(_LINES_AT_ONCE, self._allowance + earned), now
        for block in state.buffer.blocks(data):
            self._read_block(source, state, block, now)
        if data.endswith(b"\n"):
            self._resting.pop(source, None)
        else:
            self._resting[source] = now

    def settle(self, now: float) -> None:
        """Reads the bars and prompts that stand on unfinished lines."""
        for source, since in list(self._resting.items()):
            if now - since >= _REST:
                del self._resting[source]
                line = self._sources[source].buffer.unfinished
                if self._counters.may_count(line):
                    self._count(source, line, since)
                hits = self._rulebook.matching(line[-200:])
                self._at_prompt |= any(isinstance(h.entry, Mark) and h.entry.kind == "prompt" for h in hits)

    def close(self, now: float) -> None:
        for source, state in self._sources.items():
            if state.buffer.unfinished:
                self.feed(source, b"\n", now)

    def expect_steps(self, total: int) -> None:
        """An earlier attempt's global counter had this total, so a plain bar that has it is that counter."""
        self._tracker.training_starts(total)

    def stopping(self) -> None:
        """The guard begins to end the job for a reason of its own, so later errors explain nothing."""
        self._is_stopping = self._errors.ledger.is_closed = True

    def signs(self) -> Signs:
        progress = self.progress
        errors = [i for i in self._errors.ledger.live if i.strength > Strength.WARNING]
        errors = [i for i in errors if i.rule.level != "outside"]
        alarms = [self._alarm(incident) for incident in errors]
        # However many lesser ones came first, the first that is uncaught and the first death are told.
        firsts = [next((a for a in alarms if a.uncaught), None), next((a for a in alarms if a.death), None)]
        world_size = self.facts.get("world_size", "")
        return Signs(
            has_counter=progress.has_counter,
            steps_begun=self._tracker.steps_begun,
            several_steps=self._tracker.several_steps,
            advanced_at=progress.advanced_at,
            finished=progress.finished or (progress.is_global and 0 < (progress.total or 0) == progress.step),
            at_prompt=self._at_prompt,
            world_size=int(world_size) if world_size else None,
            alarms=tuple(a for n, a in enumerate(alarms) if n < _ALARMS or any(a is f for f in firsts)),
        )

    def diagnose(self, *, exit_code: int | None = None, verdict: Verdict | None = None) -> Diagnosis:
        case = Case(
            incidents=self._errors.ledger.live,
            outlived=self._errors.ledger.outlived,
            identities=self._errors.identities,
            layout=self._layout(),
            progress=self.progress,
            steps_begun=self._tracker.steps_begun,
            facts=self.facts,
            line_counts={source: state.lines for source, state in self._sources.items()},
            last_lines=self._last_lines(),
        )
        return diagnose(case, exit_code, verdict)

    def _layout(self) -> Layout:
        """What the command declares, completed by what the output shows."""
        declared = self._declared
        return structs.replace(
            declared,
            launcher=self.facts.get("launcher") or declared.launcher,
            nodes=declared.nodes or int(self.facts.get("nodes", 1)),
        )

    def _alarm(self, incident: Incident) -> Alarm:
        is_fresh = incident.advances == 0
        is_firm = incident.strength is Strength.FATAL or (incident.strength is Strength.UNCAUGHT and is_fresh)
        return Alarm(
            at=incident.at,
            cause=incident.cause,
            text=incident.message,
            rank=global_rank(incident.speaker, self._layout()),
            host=incident.speaker.host,
            uncaught=is_firm,
            death=incident.ends_job and is_fresh,
            launcher=incident.rule.launcher or None,
        )

    def _last_lines(self) -> list[Evidence]:
        source, ending, count = self._ending
        if not ending:
            return []
        name = source if isinstance(source, str) else None
        lines = ending.split(b"\n")[1:]  # the first may be cut
        first = count - len(lines) + 2
        texts = (text_of(line.rstrip(b"\r").rpartition(b"\r")[2]) for line in lines)
        return [Evidence(first + number, text, name) for number, text in enumerate(texts) if text][-3:]

    def _read_block(self, source: Hashable, state: _Source, raw: bytes, now: float) -> None:
        block = raw.replace(b"\r", b"\n")  # the offsets stay; lines are numbered in `raw`
        scan = Scan(self._rulebook, block, self._skipped, self.facts)
        position = 0
        for start, end, hits in chain(scan.lines(), [(len(block), 0, [])]):
            if start > position:
                between = raw[position:start]
                if self._errors.tracebacks.open:
                    self._errors.follow(between, Place(source, state.origin, state.lines + 1, now))
                if scan.has_counters:
                    self._read_counters(source, block, position, start, now)
                state.lines += len(between) - len(between.replace(b"\n", b""))  # quicker than count()
            if hits:
                self._read_line(
                    block[start : end - 1], hits, Place(source, state.origin, state.lines + 1, now)
                )
                state.lines += raw[end - 1 : end] == b"\n"
                position = end
        if not self._is_stopping and (self._ending[0] == source or not raw.isspace()):
            before = self._ending[1] if self._ending[0] == source else b"\n"
            self._ending = (source, (before + raw[-_ENDING:])[-_ENDING:], state.lines)

    def _read_line(self, line: bytes, hits: Sequence[Hit], place: Place) -> None:
        # A bar often stands before the message on its line, and is the older of the two.
        is_error = any(isinstance(hit.entry, Rule) and hit.entry.level != "warning" for hit in hits)
        if (not is_error or b"%|" in line) and self._counters.may_count(line):
            self._count(place.source, line, place.at)
        incident = self._errors.read(line, hits, place)
        if incident and incident.strength >= Strength.UNCAUGHT:
            self._at_prompt = False
        done = set()
        for hit in hits:
            mark = hit.entry
            if isinstance(mark, Mark) and (mark.kind, mark.name) not in done and not is_excepted(mark, line):
                done.add((mark.kind, mark.name))
                if mark.kind == "fact" or not incident:
                    self._note(mark, hit, line, place.at)

    def _note(self, mark: Mark, hit: Hit, line: bytes, now: float) -> None:
        if mark.kind == "fact":
            self.facts.setdefault(mark.name, hit.pattern.groups(line).get("value", mark.value)[:100])
            if mark.name == "epochs":
                self._tracker.epochs_mentioned()
        elif mark.kind == "checkpoint":
            self._tracker.checkpoint(step_in(line), now)
            if path := path_in(line):
                self.facts["checkpoint_path"] = path
        elif mark.kind == "resume" and (step := step_in(line)) is not None:
            self.progress.resumed_from = step
        elif mark.kind == "resume":
            self.progress.says_resumed = True
        elif mark.kind == "training":
            self._tracker.training_starts(int(hit.pattern.groups(line)["steps"].replace(",", "")))
        elif mark.kind == "finished" and self._errors.ledger.finish():
            self._tracker.finish()
        elif mark.kind == "prompt":
            self._at_prompt = True

    def _read_counters(self, source: Hashable, block: bytes, start: int, end: int, now: float) -> None:
        older = self._counters.lines_backwards(block, start, end)
        wanted = max(Strength.FATAL if self._errors.ledger else 1, int(self._allowance))
        lines = list(islice(older, wanted))
        if len(lines) == wanted:
            has_step = any(map(self._may_be_step, lines))
            if has_step and self.progress.first_step is None:
                lines += older  # the first step must be exact
            elif (anchor := self._tracker.anchor) and not (has_step and any(anchor in n for n in lines)):
                # The training step may stand further back, behind an evaluation.
                stop = block.rfind(anchor, start, end)
                if stop >= 0:
                    older = self._counters.lines_backwards(block, start, block.index(b"\n", stop))
                    lines += islice((n for n in older if anchor in n and self._may_be_step(n)), 1)
        self._allowance = max(0.0, self._allowance - len(lines))
        for line in reversed(lines):
            self._count(source, line, now)

    def _may_be_step(self, line: bytes) -> bool:
        reading = self._counters.read(line)
        return reading is not None and reading.form.kind >= Kind.PLAIN

    def _count(self, source: Hashable, line: bytes, now: float) -> None:
        reading = self._counters.read(line)
        kind = self._tracker.take(source, reading, now) if reading else None
        if kind is not None:
            self._errors.ledger.advance(kind, source, now)
            if kind is not Kind.CHORE:
                self._at_prompt = False
                self._errors.forget_unfinished()
