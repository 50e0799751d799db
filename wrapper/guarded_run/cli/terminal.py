"""Colour and a progress bar, for a terminal only."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TextIO

_CODES = {"bold": 1, "dim": 2, "red": 31, "green": 32, "yellow": 33, "cyan": 36}
_QUIET_SECONDS = 0.5  # work that is over by then shows no bar


def is_terminal(stream: TextIO) -> bool:
    return stream.isatty() and os.environ.get("TERM") != "dumb"


def painter(stream: TextIO | None = None) -> Callable[[str, str], str]:
    """`paint(text, style)` for `stream` (stdout). Styles: bold, dim, red, green, yellow, cyan or ""."""
    if not is_terminal(stream or sys.stdout) or os.environ.get("NO_COLOR"):
        return lambda text, style: text
    return lambda text, style: f"\x1b[{_CODES[style]}m{text}\x1b[0m" if text and style else text


@contextmanager
def progress_bar(total_bytes: int | None, label: str = "reading") -> Iterator[Callable[[int], object]]:
    """Yields `advance(byte_count)`. The bar is on stderr, and is wiped at the end."""
    if not is_terminal(sys.stderr):
        yield lambda byte_count: None
        return
    from tqdm import tqdm

    with tqdm(
        total=total_bytes,
        desc=label,
        unit="B",
        unit_scale=True,
        delay=_QUIET_SECONDS,
        leave=False,
        dynamic_ncols=True,
        file=sys.stderr,
    ) as bar:
        yield bar.update
