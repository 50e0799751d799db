"""Runs as text: a table of many, or one in detail."""

import os
import shlex
import textwrap
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import msgspec

from guarded_run.causes import Cause
from guarded_run.summary import Attempt
from guarded_run.views import story, words
from guarded_run.views.runs import Damaged, Run
from guarded_run.views.safety import clean_line, cleaned

Paint = Callable[[str, str], str]
Cell = tuple[str, str]  # text and style

_COLOURS = {"good": "green", "busy": "cyan", "warn": "yellow", "bad": "red", "plain": "dim"}
_PAST_RUNS = 15
_EXPLAINED_RUNS = 5
_ATTEMPTS = 8
_EVIDENCE = 4
_NOTES = 4
_LABEL_WIDTH = 10
_LAST_COLUMN = 14
_SPARE_COLUMNS = "RATE", "WALLTIME", "TRIES", "PROGRAM", "WHEN", "STARTED"


def as_data(run: Run) -> dict[str, Any]:
    """The summary, and what only a viewer can know."""
    run = cleaned(run)
    outlook = story.forecast(run)
    return {
        "path": os.path.abspath(run.folder.path),
        "state": run.state,
        "label": story.label(run),
        "needs_attention": story.needs_attention(run),
        "headline": story.headline(run),
        "next_steps": story.next_steps(run),
        "step": story.last_stepped(run).last_step,
        "eta_seconds": outlook.eta,
        "walltime_left_seconds": outlook.walltime_left,
        **msgspec.to_builtins(run.summary),
    }


def overview(
    runs: Sequence[Run], damaged: Sequence[Damaged], paint: Paint, width: int, show_all: bool = False
) -> Iterator[str]:
    live = sum(run.state == "running" for run in runs)
    shown = list(runs if show_all else runs[: live + _PAST_RUNS])
    hidden = runs[len(shown) :]
    if shown:
        header = "RUN", "PROGRAM", "STATE", "STEP", "RATE", "ETA", "WALLTIME", "TRIES", "WHEN", "LAST CAUSE"
        yield from _table(header, [_row(run) for run in shown], paint, width)
    if hidden:
        troubled = sum(map(story.needs_attention, hidden))
        count = f" ({troubled:,} ended badly)" if troubled else ""
        yield paint(f"{words.plural(len(hidden), 'older run')}{count}: add --all", "dim")
    for run in [run for run in shown if story.needs_attention(run) or story.label(run) == "paused"][
        :_EXPLAINED_RUNS
    ]:
        yield ""
        yield from _brief(cleaned(run), paint, width)
    for folder in damaged if show_all else damaged[:_EXPLAINED_RUNS]:
        yield paint(f"Passed over: {clean_line(folder.problem)}", "yellow")
    if not show_all and len(damaged) > _EXPLAINED_RUNS:
        yield paint(f"Passed over {len(damaged) - _EXPLAINED_RUNS:,} more: add --all", "yellow")


def _row(run: Run) -> list[Cell]:
    stepped, outlook, interrupted = story.last_stepped(run), story.forecast(run), story.last_interrupted(run)
    is_live = run.state == "running"
    started = run.summary.attempts[0].started_at if run.summary.attempts else run.now
    return [
        (clean_line(run.name), "bold"),
        (words.shorten(clean_line(story.program(run)), 20), ""),
        (story.label(run), _COLOURS[story.tone(run)]),
        (words.steps(stepped.last_step, stepped.total_steps), ""),
        (words.rate(run.attempt.rate) if story.label(run) == "running" else "", ""),
        (_maybe(outlook.eta) + ("!" if outlook.overruns else ""), "yellow" if outlook.overruns else ""),
        (_maybe(outlook.walltime_left), ""),
        (str(len(run.summary.attempts)), ""),
        (f"for {words.duration(round(run.now - started))}" if is_live else words.ago(run.silent_for), ""),
        (clean_line(story.cause_and_place(interrupted)) if interrupted else "", ""),
    ]


def _maybe(seconds: float | None) -> str:
    return "" if seconds is None else words.duration(round(seconds))


def _table(header: Sequence[str], rows: list[list[Cell]], paint: Paint, width: int) -> Iterator[str]:
    """Empty columns are left out, then spare ones until it fits, and the last is cut."""
    used = [index for index in range(len(header)) if any(row[index][0] for row in rows)]
    rows = [[(title, "dim") for title in header], *rows]
    widths = {index: max(len(row[index][0]) for row in rows) for index in used[:-1]}
    for title in _SPARE_COLUMNS:
        if title in header and width - sum(widths.values()) - 2 * len(widths) < _LAST_COLUMN:
            widths.pop(header.index(title), None)
    room = max(width - sum(widths.values()) - 2 * len(widths), _LAST_COLUMN)
    for row in rows:
        cells = [paint(row[index][0].ljust(size), row[index][1]) for index, size in widths.items()]
        text, style = row[used[-1]]
        yield "  ".join([*cells, paint(words.shorten(text, room), style)]).rstrip()


def _wrap(text: str, width: int, indent: str = "") -> list[str]:
    """Paths and options stay whole, so that they can be copied."""
    return textwrap.wrap(
        text, width, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False
    )


def _title(run: Run, paint: Paint, width: int) -> Iterator[str]:
    name = f"{clean_line(run.name)}: "
    lines = _wrap(name + story.headline(run), width, "  ")
    for line in lines:
        yield paint(line, _COLOURS[story.tone(run)])


def _brief(run: Run, paint: Paint, width: int) -> Iterator[str]:
    yield from _title(run, paint, width)
    for line in story.explanation(run)[:1]:
        yield words.shorten(f"  {clean_line(line)}", width)
    for step in story.next_steps(run)[:1]:
        yield from _wrap(f"  Next: {step}", width, " " * 8)
    yield paint(f"  More: guarded-run status {story.argument(run)}", "dim")


def detail(run: Run, paint: Paint, width: int, show_all: bool = False) -> Iterator[str]:
    run = cleaned(run)
    summary, attempt = run.summary, run.attempt

    def field(name: str, lines: Sequence[str], wrap: bool = True) -> Iterator[str]:
        room = max(width - _LABEL_WIDTH, 30)
        for line in lines:
            pieces = _wrap(line, room) if wrap else line.splitlines()
            for piece in pieces:
                yield paint(name.ljust(_LABEL_WIDTH), "dim") + piece
                name = ""

    yield from _title(run, paint, width)
    yield ""
    why = [words.shorten(line, 4 * width) for line in story.explanation(run)]
    is_progressing = story.label(run) == "running" and not story.pause(run)
    if is_progressing and summary.verdict:
        yield from field("Verdict", [story.verdict_text(run, summary.verdict)])
    yield from field("Verdict" if story.pause(run) else "Why", why)
    if run.state in ("failed", "stopped"):
        evidence = [item.text for item in attempt.evidence if item.text != attempt.headline][:_EVIDENCE]
        yield from field("Evidence", [words.shorten(text, 2 * width) for text in evidence])
    yield from field("Next", story.next_steps(run))
    if summary.next_command and run.state != "running":
        yield from field("Run", [summary.next_command], wrap=False)
    yield from field("Progress", [_progress(run)])
    yield from field("Time", [_times(run)])
    yield from field("Guard", [_guard(run)])
    yield from field("Command", [words.shorten(shlex.join(attempt.command), 4 * width)])
    yield from field("Notes", summary.notes if show_all else summary.notes[-_NOTES:])
    if len(summary.attempts) > 1:
        yield ""
        yield from _attempts(run, paint, width, show_all)
    yield ""
    others = "stacks, report" if run.state == "running" or attempt.stacks else "report"
    yield paint(f"More: guarded-run logs {story.argument(run)}  (also: {others})", "dim")


def _progress(run: Run) -> str:
    attempt = story.last_stepped(run)
    if attempt.last_step is None:
        return "no step seen"
    saved = next((a.checkpoint_step for a in reversed(run.summary.attempts) if a.checkpoint_step), None)
    parts = [f"step {words.steps(attempt.last_step, attempt.total_steps)}"]
    if story.pause(run) and attempt.last_step_at:
        parts[0] += f" ({words.ago(run.now - attempt.last_step_at)})"
    parts += [
        words.rate(attempt.rate),
        "" if attempt.loss is None else f"loss {words.number(attempt.loss)}",
        f"checkpoint at step {saved:,}" if saved else "",
    ]
    return ", ".join(filter(None, parts))


def _times(run: Run) -> str:
    if not run.summary.attempts:
        return ""
    started, outlook = run.summary.attempts[0].started_at, story.forecast(run)
    parts = [f"started {words.moment(started)}"]
    if run.state != "running":
        verb = "last heard from" if run.state == "lost" else "ended"
        parts.append(f"{verb} {words.duration(run.end_of(run.attempt) - started)} later")
        parts.append(words.ago(run.silent_for))
    if outlook.eta is not None:
        parts.append(f"ETA {_maybe(outlook.eta)}")
    if outlook.walltime_left is not None:
        parts.append(f"{_maybe(outlook.walltime_left)} of walltime left")
    return ", ".join(parts)


def _guard(run: Run) -> str:
    summary = run.summary
    parts = [
        f"pid {summary.guard.pid} on {summary.guard.host}" if summary.guard else "",
        f"{summary.scheduler} job {run.attempt.job_id}" if run.attempt.job_id else "",
        f"heard from {words.ago(run.silent_for)}" if run.state == "running" else "",
        "" if summary.exit_code is None else f"exit code {summary.exit_code}",
    ]
    return ", ".join(filter(None, parts))


def _attempts(run: Run, paint: Paint, width: int, show_all: bool) -> Iterator[str]:
    shown = run.summary.attempts if show_all else run.summary.attempts[-_ATTEMPTS:]
    header = "TRY", "STARTED", "TOOK", "STEPS", "THEN", "CAUSE"
    titles, *lines = _table(header, [_attempt_row(run, attempt) for attempt in shown], paint, width)
    yield titles
    if earlier := len(run.summary.attempts) - len(shown):
        yield paint(f"{words.plural(earlier, 'earlier attempt')}: add --all", "dim")
    for attempt, line in zip(shown, lines, strict=True):
        yield line
        for correction in attempt.corrections:
            verb = "taken back" if correction.taken_back else "changed"
            yield words.shorten(f"     {verb}: {clean_line(correction.reason)}", width)
            for change in correction.diff:
                colour = "green" if change.startswith("+") else "red"
                yield paint(words.shorten(f"       {clean_line(change)}", width), colour)


def _attempt_row(run: Run, attempt: Attempt) -> list[Cell]:
    cause = ""
    if attempt.cause != Cause.NONE:
        cause = ": ".join(filter(None, (story.cause_and_place(attempt), attempt.headline)))
    return [
        (str(attempt.number), ""),
        (words.moment(attempt.started_at), ""),
        (words.duration(run.end_of(attempt) - attempt.started_at), ""),
        (words.step_range(attempt.first_step, attempt.last_step), ""),
        (attempt.action or "", ""),
        (clean_line(cause), "red" if story.is_fault(attempt) else ""),
    ]
