"""Numbers and times as the views write them."""

import math
import time
from collections.abc import Sequence
from itertools import groupby

from guarded_run.durations import format_duration
from guarded_run.judging.findings import Group

_LONGEST = 1000 * 365 * 86400.0


def duration(seconds: float) -> str:
    return format_duration(min(seconds, _LONGEST))


def ago(seconds: float) -> str:
    return "just now" if seconds < 1 else f"{duration(round(seconds))} ago"


def moment(at: float) -> str:
    """In the viewer's time zone."""
    return time.strftime("%a %-d %b %H:%M:%S", time.localtime(at))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def steps(step: int | None, total: int | None) -> str:
    if step is None:
        return ""
    return f"{step:,}/{total:,}" if total else f"{step:,}"


def rate(per_second: float | None) -> str:
    if not per_second or per_second < 0:
        return ""
    return f"{number(per_second, 3)}/s" if per_second >= 1 else f"{duration(1 / per_second)}/step"


def number(value: float, digits: int = 4) -> str:
    if math.isfinite(value) and 10 ** (digits - 1) <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value:.{digits}g}"


def shorten(text: str, width: int) -> str:
    return text if len(text) <= width else text[: max(width - 3, 0)] + "..."


def step_range(first: int | None, last: int | None) -> str:
    if last is None:
        return ""
    return f"{last:,}" if first in (None, last) else f"{first:,} to {last:,}"


def share(fraction: float) -> str:
    return "<1%" if 0 < fraction < 0.005 else ">99%" if 0.995 <= fraction < 1 else f"{fraction:.0%}"


def ranges(numbers: Sequence[int], most: int = 6) -> str:
    """Such as "0-3, 5"."""
    parts: list[str] = []
    for _, pairs in groupby(enumerate(sorted(numbers)), key=lambda pair: pair[1] - pair[0]):
        if len(parts) == most:
            return ", ".join([*parts, "..."])
        first, *rest = (number for _, number in pairs)
        parts.append(f"{first}-{rest[-1]}" if rest else str(first))
    return ", ".join(parts)


def who(group: Group) -> str:
    if group.count == 1 and group.ranks:
        return f"rank {group.ranks[0]}"
    return plural(group.count, "rank") + (f" ({ranges(group.ranks)})" if group.ranks else "")
