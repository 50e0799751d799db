"""A run as one page that needs no network and runs no script."""

import base64
import hashlib
import shlex
import time
from collections.abc import Iterator
from importlib.resources import files
from itertools import chain

import jinja2
from markupsafe import Markup
from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.summary import Attempt
from guarded_run.views import charts, rank_grid, story, time_spent, words
from guarded_run.views.runs import Run
from guarded_run.views.safety import clean_line, cleaned

_ATTEMPTS_IN_FULL = 30
_ATTEMPTS_LISTED = 500
_FLAG_GAP = 7.0  # percent of the width that a flag needs on a phone


class Flag(Struct, frozen=True):
    """Marks an attempt's early end on the timeline."""

    position: float
    attempt: Attempt
    is_labelled: bool


def render(run: Run) -> str:
    run = cleaned(run)
    attempts = run.summary.attempts
    spans = time_spent.spans(run)
    axis = charts.TimeAxis(spans) if spans else None
    rows = chain(_ends_of_attempts(attempts), charts.read_rows(run.folder.events))
    faults = [attempt for attempt in attempts if story.is_fault(attempt)]
    style = files(__package__).joinpath("report.css").read_text(encoding="utf-8")
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, "."),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["at"] = lambda percent: f"{percent:.2f}%"
    environment.globals.update(story=story, words=words, rank_grid=rank_grid, PHASES=time_spent.NAMES)
    return environment.get_template("report.html").render(
        style=Markup(style),
        style_hash=base64.b64encode(hashlib.sha256(style.encode()).digest()).decode(),
        run=run,
        name=clean_line(run.name),
        command=shlex.join(run.attempt.command),
        zone=time.strftime("%Z", time.localtime(run.now)),
        spans=spans,
        totals=time_spent.totals(spans),
        axis=axis,
        charts=charts.draw(rows, axis, {attempt.number for attempt in attempts}) if axis else [],
        flags=_flags(run, axis) if axis else [],
        faults=faults,
        listed=attempts[-_ATTEMPTS_LISTED:][::-1],
        in_full={attempt.number for attempt in faults[-_ATTEMPTS_IN_FULL:] + attempts[-1:]},
        opened={attempt.number for attempt in (faults[-1:] or attempts[-1:])},
    )


def _ends_of_attempts(attempts: list[Attempt]) -> Iterator[charts.Row]:
    """The journal is thinned, and may lack them."""
    for attempt in attempts:
        if attempt.first_step_at:
            yield charts.Row("progress", attempt.first_step_at, attempt.number, attempt.first_step)
        if attempt.last_step_at:
            yield charts.Row(
                "progress", attempt.last_step_at, attempt.number, attempt.last_step, attempt.loss
            )


def _flags(run: Run, axis: charts.TimeAxis) -> list[Flag]:
    """Where flags crowd, faults and then the newest keep their numbers."""
    ended = [attempt for attempt in run.summary.attempts if attempt.cause != Cause.NONE]
    flags, labelled = [], list[float]()
    for attempt in sorted(ended, key=lambda attempt: (story.is_fault(attempt), attempt.number), reverse=True):
        position = axis.position(run.end_of(attempt))
        has_room = all(abs(position - other) >= _FLAG_GAP for other in labelled)
        flags.append(Flag(position, attempt, has_room))
        if has_room:
            labelled.append(position)
    return flags[::-1]
