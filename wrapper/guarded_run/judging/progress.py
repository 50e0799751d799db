"""Follows every counter in the output, and decides which one is the training step."""

import math
from collections.abc import Hashable

from msgspec import Struct

from guarded_run.judging.findings import Progress
from guarded_run.reading.counters import Reading
from guarded_run.reading.forms import Kind

_MOST_COUNTERS = 30_000
_MOST_IN_A_SOURCE = 64
_RECENT = 4


class _Counter(Struct, kw_only=True, gc=False):
    kind: Kind
    name: bytes
    total: int | None
    is_bar: bool
    anchor: bytes
    value: int = -1
    epoch: int | None = None
    first: int | None = None
    first_at: float = 0.0
    # Hung ranks may repeat their last, unequal steps in turn. Only a value not seen lately is news.
    recent: tuple[tuple[int | None, int], ...] = ()
    recent_as_of: int = 0
    advances: int = 0
    started_over: bool = False
    crossed_epochs: bool = False
    agreements: int = 0  # times in a row that it showed the training step
    agreed_on: int = -1
    spans_run: bool = False  # something else showed that it does

    @property
    def is_complete(self) -> bool:
        return self.total is not None and self.value >= self.total


class ProgressTracker:
    def __init__(self) -> None:
        self.progress = Progress()
        self.steps_begun = False
        self.several_steps = False
        self._counters: dict[Hashable, dict[tuple[object, ...], _Counter]] = {}
        self._count = 0
        self._main: _Counter | None = None
        self._advances = 0
        self._epoch: int | None = None
        self._planned_steps: int | None = None
        self._has_epochs = False
        self._last_loss: dict[bytes, bytes] = {}
        self._rate_from: tuple[float, int] | None = None

    @property
    def anchor(self) -> bytes:
        return self._main.anchor if self._main else b""

    def take(self, source: Hashable, reading: Reading, now: float) -> Kind | None:
        """Returns the kind of the counter if it advanced."""
        if reading.value is None:
            return self._take_loss(reading, now)
        counter = self._counter(source, reading)
        if reading.form.kind is Kind.EPOCH:
            self._epoch = reading.value
        epoch = self._epoch if reading.epoch is None else reading.epoch
        is_new = counter.value < 0
        self._compare_with_main(counter, reading.value)
        advanced = self._move(counter, reading.value, epoch, now)
        is_sure = reading.form.is_sure or counter.advances > 0
        if is_new:
            advanced = (
                is_sure and counter.kind is not Kind.CHORE and (reading.value > 0 or not counter.is_bar)
            )
        if is_sure and counter.kind is not Kind.CHORE:
            self.progress.has_counter = True
        if advanced:
            self._advanced(now)
            counter.recent_as_of = self._advances
        if is_sure and counter.kind >= Kind.EPOCH and self._claims_main(counter):
            self._publish(counter, reading, now, advanced)
        elif advanced and counter.kind >= Kind.EPOCH:
            self._note_loss(reading.loss)
            if (
                counter.agreements >= 2
                and not counter.started_over
                and reading.value > (self.progress.step or 0)
            ):
                self.progress.step, self.progress.last_step_at = reading.value, now
        return counter.kind if advanced else None

    def training_starts(self, planned_steps: int | None) -> None:
        self._planned_steps = planned_steps or self._planned_steps

    def epochs_mentioned(self) -> None:
        """Any counter may then start over with the next epoch, until it is seen not to."""
        self._has_epochs = True
        self.progress.is_global = self._main is not None and self._is_global(self._main)

    def checkpoint(self, step: int | None, now: float) -> None:
        progress = self.progress
        progress.checkpoints += 1
        progress.checkpoint_step = progress.step if step is None else step
        progress.checkpoint_at = now

    def finish(self) -> None:
        self.progress.finished = True
        if self._main and self._main.kind is Kind.PLAIN:
            self._main.kind = Kind.STEP  # or the bar of a final evaluation would take its place

    def _advanced(self, now: float) -> None:
        self._advances += 1
        self.progress.advanced_at = now

    def _counter(self, source: Hashable, reading: Reading) -> _Counter:
        if self._count >= _MOST_COUNTERS:
            self._counters.clear()
            self._count = 0
        counters = self._counters.setdefault(source, {})
        family = (
            min(reading.form.kind, Kind.PLAIN) if reading.form.is_bar else reading.form.kind
        )  # a bar gains its loss later
        key = (family, reading.form.name, reading.total, reading.form.is_bar)
        counter = counters.pop(key, None)
        if counter is None:
            counter = _Counter(
                kind=reading.form.kind,
                name=reading.form.name,
                total=reading.total,
                is_bar=reading.form.is_bar,
                anchor=reading.anchor,
            )
            if reading.form.kind is Kind.PLAIN and reading.total and reading.total == self._planned_steps:
                counter.kind, counter.spans_run = Kind.STEP_WITH_LOSS, True
            if len(counters) >= _MOST_IN_A_SOURCE:
                del counters[next(key for key, old in counters.items() if old is not self._main)]
            else:
                self._count += 1
        counters[key] = counter  # last, as the most recently used
        counter.kind = max(counter.kind, reading.form.kind)
        return counter

    def _move(self, counter: _Counter, value: int, epoch: int | None, now: float) -> bool:
        if counter.first is None and (value > 0 or not counter.is_bar):  # a resumed bar shows 0, then jumps
            counter.first, counter.first_at = value, now
        if (epoch, value) == (counter.epoch, counter.value):
            return False
        if counter.recent_as_of != self._advances:
            counter.recent, counter.recent_as_of = counter.recent[-1:], self._advances
        if (epoch, value) in counter.recent:
            counter.started_over |= value < counter.value / 2
            return False
        counter.recent = (*counter.recent[1 - _RECENT :], (epoch, value))
        new_epoch = epoch != counter.epoch and counter.epoch is not None
        if value < counter.value:
            if not new_epoch and value > counter.value / 2 and counter.value - value <= 2:
                return False  # a rank that lags
            counter.started_over = True
        elif new_epoch and value > counter.value >= 0:
            counter.crossed_epochs = True
        advanced = counter.value >= 0 and (value > counter.value or (new_epoch and value > 0))
        counter.value, counter.epoch = value, epoch
        counter.advances += advanced
        return advanced

    def _compare_with_main(self, counter: _Counter, value: int) -> None:
        """Programs often show the step twice, as in a bar and in a line every hundred steps."""
        main = self._main
        if main is None or main is counter or main.value == counter.agreed_on:
            return
        if main.started_over:
            counter.agreements = 0
        elif main.value in (counter.value, value):
            counter.agreements, counter.agreed_on = counter.agreements + 1, main.value

    def _claims_main(self, counter: _Counter) -> bool:
        main = self._main
        if main is None or main is counter:
            return True
        if (counter.name, counter.total, counter.kind) == (main.name, main.total, main.kind):
            return (counter.epoch or 0, counter.value) > (main.epoch or 0, main.value)  # another rank's copy
        if counter.kind != main.kind:
            if counter.kind > main.kind:
                return (
                    counter.advances > 0 or main.advances == 0 or main.is_complete or main.kind <= Kind.EPOCH
                )
            return main.advances == 0 and counter.advances > 1
        if counter.kind is Kind.PLAIN:
            # Evaluation draws a second plain bar while the training bar is under way.
            return main.is_complete or main.value == 0 or (counter.total or 0) > 10 * (main.total or 0)
        if counter.name == main.name and counter.advances:
            return True  # a new phase, or an epoch of another length
        return counter.advances > main.advances + 1 or (main.is_complete and counter.advances > 0)

    def _publish(self, counter: _Counter, reading: Reading, now: float, advanced: bool) -> None:
        progress = self.progress
        if counter is not self._main:
            self._main, self._rate_from = counter, None
        progress.total = counter.total
        progress.is_global = self._is_global(counter)
        progress.first_step = counter.first
        progress.step = None if counter.first is None else counter.value
        if counter.first is None:
            return
        self.several_steps |= counter.value != counter.first
        if progress.first_step_at is None:
            progress.first_step_at = counter.first_at
        if advanced or progress.last_step_at is None:
            # "Epoch 1" is printed before its first step.
            self.steps_begun |= counter.kind > Kind.EPOCH or counter.advances > 0 or reading.loss is not None
            progress.last_step_at = now
            progress.finished &= counter.kind is Kind.EPOCH or counter.is_complete
            progress.rate = reading.rate or self._measured_rate(counter.value, now)
            self._note_loss(reading.loss)
        elif reading.loss is not None and math.isfinite(reading.loss):
            progress.loss = reading.loss

    def _is_global(self, counter: _Counter) -> bool:
        """Only when sure: a job whose global counter starts over is stopped."""
        if counter.started_over or counter.kind in (Kind.EPOCH, Kind.PLAIN):
            return False
        if counter.kind is Kind.GLOBAL_STEP or counter.spans_run or counter.crossed_epochs:
            return True
        if counter.is_bar and counter.name not in (b"steps", b"training progress", b"training steps"):
            return False
        return counter.epoch is None and not self._has_epochs and counter.name not in (b"batch", b"")

    def _measured_rate(self, step: int, now: float) -> float | None:
        since, then = self._rate_from or (now, step)
        if self._rate_from is None or step < then or now - since > 30:
            self._rate_from = (now, step)
        return (step - then) / (now - since) if now > since and step > then else self.progress.rate

    def _take_loss(self, reading: Reading, now: float) -> Kind | None:
        main = self._main
        if main and main.kind is Kind.PLAIN and not main.is_complete:
            main.kind = Kind.STEP_WITH_LOSS
        if main and main.is_bar and not main.name and reading.form.name == b"trainer":
            main.kind, main.spans_run = (
                Kind.STEP_WITH_LOSS,
                True,
            )  # Hugging Face's Trainer draws one bar for the whole run
            self.progress.is_global = self._is_global(main)
        if len(self._last_loss) > _MOST_IN_A_SOURCE:
            self._last_loss.clear()
        is_first = reading.form.name not in self._last_loss
        is_nan = reading.loss is not None and math.isnan(reading.loss)
        changed = is_nan or not reading.metric or self._last_loss.get(reading.form.name) != reading.metric
        self._last_loss[reading.form.name] = reading.metric
        if not changed or (is_first and reading.form.name not in (b"trainer", b"custom")):
            return None
        self._note_loss(reading.loss)
        self.progress.has_counter = self.steps_begun = True
        self._advanced(now)
        if main is None:
            self.several_steps |= not is_first
            self.progress.last_step_at = now
            if self.progress.first_step_at is None:
                self.progress.first_step_at = now
        return Kind.LOSS

    def _note_loss(self, loss: float | None) -> None:
        if loss is None:
            return
        is_finite = math.isfinite(loss)
        self.progress.loss = loss if is_finite else None  # JSON has no NaN
        self.progress.non_finite_losses = 0 if is_finite else self.progress.non_finite_losses + 1
