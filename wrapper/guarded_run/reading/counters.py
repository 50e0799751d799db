"""Reads the numbers of a progress line."""

from collections.abc import Iterator, Sequence
from functools import cached_property

from msgspec import Struct

from guarded_run.reading.forms import Form, Kind, form_of
from guarded_run.reading.patterns import Pattern, PatternSet

# No line without one of these has a counter.
SIGNS_OF_A_COUNTER = (
    r"(?i)(?:step|iter|iteration|batch|update|epoch|episode|round|\bitr?|\bep)s?(?:_num|_idx|_id)?"
    r"[\"'\]) \t:=#\[(|]*\d",
    r"\d ?(?:/| of ) *[\d?U-]|\d%\||\d[a-z]+ \[\d\d:\d\d",
    r"(?i)loss[\w/]*[\"' :=(\[|]+(?:tensor\()?-?(?:\d|nan|inf)",
    r"(?i)(?:reward|fitness|mse|return)s?[ :=]+-?\d+\.\d",
    r"(?:^|: )\d+[:,]?[ \t]+(?:train )?(?:tensor\(\d+\.|\d+\.\d\d\d)",
    r"(?i)\d (?:training )?(?:steps|batches|iterations)\W+loss",
    r":::MLLOG",
)
_LONGEST = 1500
_FIRST_WINDOW, _LARGEST_WINDOW = 512, 32 << 10
_MULTIPLES = {b"k": 1e3, b"K": 1e3, b"M": 1e6, b"G": 1e9, b"T": 1e12}


class Reading(Struct, kw_only=True, gc=False):
    form: Form
    value: int | None = None
    total: int | None = None
    epoch: int | None = None
    loss: float | None = None
    metric: bytes = b""
    rate: float | None = None
    anchor: bytes = b""


def _float(text: bytes) -> float | None:
    try:
        return float(text)
    except ValueError:
        return None


def _integer(text: bytes) -> int | None:
    if text.isdigit():
        return int(text)
    multiple = _MULTIPLES.get(text[-1:])
    number = _float((text[:-1] if multiple else text).replace(b",", b""))
    return int(number * (multiple or 1)) if number is not None and 0 <= number < 1e18 else None


class CounterReader:
    def __init__(self, custom: Sequence[Pattern]) -> None:
        self._custom = custom

    @cached_property
    def _signs(self) -> PatternSet:
        return PatternSet([*SIGNS_OF_A_COUNTER, *(pattern.text for pattern in self._custom)], 8 << 20)

    def may_count(self, text: bytes) -> bool:
        return bool(self._signs.matching(text))

    def lines_backwards(self, block: bytes, start: int, end: int) -> Iterator[bytes]:
        """The lines that may have a counter, the newest first."""
        size = _FIRST_WINDOW
        while end > start:
            cut = max(start, block.rfind(b"\n", start, max(start, end - size)) + 1)
            if self.may_count(window := block[cut:end]):
                yield from filter(self._signs.matching, reversed(window.split(b"\n")))
            end, size = cut, min(2 * size, _LARGEST_WINDOW)

    def read(self, line: bytes) -> Reading | None:
        for pattern in self._custom:
            if pattern.occurs_in(line):
                return _custom(pattern, line)
        if len(line) > _LONGEST:
            line = line[-_LONGEST:] if line.count(b"%|") > 1 else line[:_LONGEST]
        form = form_of(line)
        if form is None:
            return None
        rate = _float(line[form.rate]) if form.rate else None
        reading = Reading(
            form=form,
            value=_integer(line[form.value]) if form.value else None,
            total=_integer(line[form.total]) if form.total else None,
            epoch=_integer(line[form.epoch]) if form.epoch else None,
            loss=_float(line[form.loss]) if form.loss else None,
            metric=line[form.metric] if form.metric else b"",
            rate=1 / rate if rate and form.rate_is_seconds else rate,
            anchor=line[form.anchor] if form.anchor else b"",
        )
        if form.value and (
            reading.value is None or (form.is_fraction and reading.value > (reading.total or 0))
        ):
            return None
        return reading


def _custom(pattern: Pattern, line: bytes) -> Reading:
    groups = {name: text.encode()[:30] for name, text in pattern.groups(line).items()}
    step = _integer(groups.get("step") or groups.get("1") or b"")
    # Without a step, each such line is progress.
    form = Form(kind=Kind.LOSS if step is None else Kind.CUSTOM, name=b"custom")
    loss, total = groups.get("loss", b""), _integer(groups.get("total", b""))
    return Reading(form=form, value=step, total=total, loss=_float(loss), metric=loss)
