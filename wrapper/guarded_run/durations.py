"""Times as people write them."""

import re

from guarded_run.errors import UsageError

_NUMBER = r"([0-9]{1,9}(?:\.[0-9]{1,9})?)"
_UNITS = rf"(?:{_NUMBER} ?d ?)?(?:{_NUMBER} ?h ?)?(?:{_NUMBER} ?m(?:in)? ?)?(?:{_NUMBER} ?s)?"
_CLOCK = r"(?:([0-9]{1,4})-)?([0-9]{1,6}):([0-5]?[0-9]):([0-5]?[0-9])"
_SECONDS = (86400, 3600, 60, 1)


def parse_duration(text: str) -> float:
    """Seconds. A bare number and `10:00` are refused: schedulers disagree on what they mean."""
    plain = text.strip().lower()
    match = re.fullmatch(_UNITS, plain) or re.fullmatch(_CLOCK, plain)
    if not plain or not match:
        raise UsageError(f"{text!r} is not a time; write it like 90s, 10m, 2h, 1h30m or 01:30:00")
    return sum(float(part or 0) * unit for part, unit in zip(match.groups(), _SECONDS, strict=True))


def format_duration(seconds: float) -> str:
    """The two largest units, in a form that `parse_duration` reads."""
    if seconds < 9.95:
        return f"{round(max(seconds, 0), 1):g}s"
    left = round(seconds)
    parts: list[str] = []
    for name, unit in zip("dhms", _SECONDS, strict=True):
        count, left = divmod(left, unit)
        if count or parts:
            parts.append(f"{count}{name}" if count else "")
    return "".join(parts[:2])
