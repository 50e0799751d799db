"""The geometry of the report's charts. Positions are percentages, so that a chart fits any width."""

import math
import time
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import groupby, islice
from operator import itemgetter
from pathlib import Path

import msgspec
from msgspec import Struct

from guarded_run.views import words
from guarded_run.views.time_spent import Span

_COLUMNS = 600  # each keeps its lowest and highest point, so no spike is lost
_LONGEST_ROW = 4096  # progress rows are short; the long ones are probe samples
_WIDEST_WAIT = 0.04  # of the time in attempts
_WIDEST_WAITS = 0.25
_MARK_GAP = 2.5
_LARGEST_VALUE = 1e100
_LOG_SCALE_FROM = 50  # the highest loss over the lowest


class Tick(Struct, frozen=True):
    position: float
    label: str


class TimeAxis:
    """Long waits between attempts are drawn short, or a night in the queue would hide the work."""

    def __init__(self, spans: list[Span]) -> None:
        waits = sum(span.phase == "waiting" for span in spans)
        busy = sum(span.end - span.start for span in spans if span.phase != "waiting")
        widest = busy * min(_WIDEST_WAIT, _WIDEST_WAITS / max(waits, 1)) or math.inf
        self.is_squeezed = False
        self._times, self._lengths = [spans[0].start], [0.0]
        for span in spans:
            if (length := span.end - self._times[-1]) > 0:
                if span.phase == "waiting" and length > 2 * widest:
                    length, self.is_squeezed = widest, True
                self._times.append(span.end)
                self._lengths.append(self._lengths[-1] + length)

    @property
    def column_seconds(self) -> float:
        return max(self._lengths[-1] / _COLUMNS, 1e-6)

    def position(self, at: float) -> float:
        return 100 * _interpolate(at, self._times, self._lengths) / self._lengths[-1]

    def ticks(self) -> list[Tick]:
        whole = self._times[-1] - self._times[0]
        form = "%H:%M:%S" if whole < 1200 else "%H:%M" if whole < 43200 else "%-d %b %H:%M"
        ticks = []
        for position in (0, 25, 50, 75, 100):
            at = _interpolate(self._lengths[-1] * position / 100, self._lengths, self._times)
            ticks.append(Tick(position, time.strftime(form, time.localtime(at))))
        return ticks


def _interpolate(value: float, source: list[float], target: list[float]) -> float:
    index = min(max(bisect_right(source, value), 1), len(source) - 1)
    share = (value - source[index - 1]) / (source[index] - source[index - 1] or 1)
    return target[index - 1] + min(max(share, 0), 1) * (target[index] - target[index - 1])


class Row(Struct, frozen=True, gc=False):
    event: str
    time: float
    attempt: int
    step: int | None = None
    loss: float | None = None


def read_rows(events: Path) -> Iterator[Row]:
    """The progress and checkpoint rows. Damaged and half-written ones are passed over."""
    decode = msgspec.json.Decoder(Row).decode
    try:
        with events.open("rb", buffering=1 << 20) as file:
            while line := file.readline(1 << 20):
                if len(line) < _LONGEST_ROW and (b'"progress"' in line or b'"checkpoint"' in line):
                    try:
                        yield decode(line)
                    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                        continue
    except OSError:  # the summary alone still gives each attempt's ends
        return


Point = tuple[float, float]


class Series:
    """One value over time, in bounded memory."""

    def __init__(self, axis: TimeAxis) -> None:
        self._axis = axis
        self._columns: dict[tuple[int, int], list[Point]] = {}

    def add(self, attempt: int, points: Sequence[Point]) -> None:
        """`points` are times and values that share a column."""
        if points:
            key = attempt, int(self._axis.position(points[0][0]) * _COLUMNS / 100)
            points = [*self._columns.get(key, ()), *points]
            self._columns[key] = [min(points, key=itemgetter(1)), max(points, key=itemgetter(1))]

    def lines(self) -> list[list[Point]]:
        """One for each attempt."""
        by_attempt = groupby(sorted(self._columns.items()), key=lambda item: item[0][0])
        lines = (
            sorted(
                {
                    (self._axis.position(at), value)
                    for _, extremes in columns
                    for at, value in extremes
                    if abs(value) < _LARGEST_VALUE
                }
            )
            for _, columns in by_attempt
        )
        return [line for line in lines if line]


class Chart(Struct, frozen=True):
    title: str
    path: str  # in a box of 100 by 100
    ticks: list[Tick]
    marks: list[Point]


def _chart(title: str, series: Series, marks: list[list[Point]], is_count: bool) -> Chart | None:
    lines = series.lines()
    values = [value for line in lines for _, value in line]
    if not values:
        return None
    low, high = min(values), max(values)
    is_log = not is_count and low > 1 / _LARGEST_VALUE and high / low > _LOG_SCALE_FROM
    scale = math.log10 if is_log else float
    levels = _round_levels(scale(low), scale(high), whole=is_count or is_log)
    if len(levels) > 3 and scale(high) < (3 * levels[-2] + levels[-1]) / 4:  # barely past a level
        levels.pop()
    top = max(levels[-1], scale(high))

    def height(scaled: float) -> float:
        return min(max(100 * (top - scaled) / (top - levels[0]), 0), 100)

    # "h0" makes a dot of a line with one point.
    path = "".join(
        "M" + "L".join(f"{x:.2f} {height(scale(y)):.2f}" for x, y in line) + "h0" for line in lines
    )
    return Chart(
        f"{title} (log scale)" if is_log else title,
        path,
        [Tick(height(level), words.number(10**level if is_log else level, 5)) for level in levels],
        list({int(x / _MARK_GAP): (x, height(y)) for line in marks for x, y in line}.values()),
    )


def _round_levels(low: float, high: float, whole: bool) -> list[float]:
    rough = max((high - low) / 4, abs(high) * 1e-4, abs(low) * 1e-4, 1 if whole else 1e-12)
    unit = 10.0 ** math.floor(math.log10(rough))
    gap = next(unit * factor for factor in (1, 2, 5, 10, 20) if unit * factor >= rough)
    first = math.floor(low / gap)
    return [gap * index for index in range(first, max(math.ceil(high / gap), first + 1) + 1)]


def draw(rows: Iterable[Row], axis: TimeAxis, attempts: set[int]) -> list[Chart]:
    steps, losses, checkpoints = Series(axis), Series(axis), Series(axis)
    width = axis.column_seconds
    for (event, attempt, _), group in groupby(rows, lambda row: (row.event, row.attempt, row.time // width)):
        while attempt in attempts and (column := list(islice(group, 10_000))):
            counted = [(row.time, row.step) for row in column if row.step is not None]
            if event == "checkpoint":
                checkpoints.add(attempt, counted)
            elif event == "progress":
                steps.add(attempt, counted)
                losses.add(attempt, [(row.time, row.loss) for row in column if row.loss is not None])
    charts = _chart("Step", steps, checkpoints.lines(), True), _chart("Loss", losses, [], False)
    return [chart for chart in charts if chart]
