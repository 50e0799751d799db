"""summary.md: on one screen, what happened, why, what was changed and what to do next."""

import re
import shlex
from collections.abc import Iterable, Sequence

from guarded_run.causes import FROM_OUTSIDE, Cause
from guarded_run.durations import format_duration
from guarded_run.judging.findings import Group
from guarded_run.summary import Attempt, Summary

_ATTEMPTS_SHOWN = 6
_WIDTH = 200


def where(attempt: Attempt) -> str:
    has_ranks = attempt.stacks or (attempt.world_size or 0) > 1
    rank = f"rank {attempt.rank}" if attempt.rank is not None else "rank not known" if has_ranks else ""
    return ", ".join(filter(None, [rank, attempt.host and f"on {attempt.host}"]))


def failure_line(attempt: Attempt) -> str:
    at = "" if attempt.last_step is None else f" after step {attempt.last_step}"
    blamed = "" if attempt.cause in FROM_OUTSIDE or not where(attempt) else f" ({where(attempt)})"
    return f"{attempt.cause}{blamed}{at}" + (f": {_short(attempt.headline)}" if attempt.headline else "")


def render(summary: Summary) -> str:
    """`summary` must be redacted already."""
    attempts = summary.attempts
    exit_code = "" if summary.exit_code is None else f" (exit code {summary.exit_code})"
    lines = [f"# Run {_text(summary.run_id)}: {summary.outcome}{exit_code}"]
    if attempts:
        lines += [*_block([_short(shlex.join(attempts[0].command))]), *_table(attempts, summary.updated_at)]
    if summary.verdict and summary.verdict.reason:
        lines += ["", f"Now {summary.verdict.state}: {_text(summary.verdict.reason)}"]
    failures = [attempt for attempt in attempts if attempt.cause is not Cause.NONE]
    if failures:
        lines += _why(failures[-1])
    corrections = [correction for attempt in attempts for correction in attempt.corrections][-4:]
    if corrections:
        lines += ["", "## What was changed"]
    for correction in corrections:
        lines += ["", ("Taken back: " if correction.taken_back else "") + _text(correction.reason)]
        lines += _block(map(_short, correction.diff), "diff")
    if summary.notes:
        lines += ["", "## Notes", "", *(f"- {_text(note)}" for note in summary.notes[-5:])]
    todo = attempts[-1].advice if attempts else []
    if todo or summary.next_command:
        lines += ["", "## What to do next", *[""] * bool(todo), *(f"- {_text(item)}" for item in todo)]
    if summary.next_command:
        lines += ["", "The command that worked:" if summary.outcome == "succeeded" else "The command to run:"]
        lines += _block([summary.next_command], "sh")
    return "\n".join(lines) + "\n"


def _table(attempts: Sequence[Attempt], now: float) -> list[str]:
    rows = ["", "| Attempt | Ran for | Last step | Cause | Where | Then |", "|---|---|---|---|---|---|"]
    if len(attempts) > _ATTEMPTS_SHOWN:
        rows.append(f"| 1 to {len(attempts) - _ATTEMPTS_SHOWN} | | | see summary.json | | |")
    for attempt in attempts[-_ATTEMPTS_SHOWN:]:
        failed = attempt.cause is not Cause.NONE
        total = f" of {attempt.total_steps}" if attempt.total_steps else ""
        cells = (
            attempt.number,
            format_duration((attempt.ended_at or now) - attempt.started_at),
            "" if attempt.last_step is None else f"{attempt.last_step}{total}",
            attempt.cause if failed else "",
            _text(where(attempt)) if failed and (attempt.host or attempt.rank is not None) else "",
            attempt.action or "running",
        )
        rows.append(f"| {' | '.join(map(str, cells))} |")
    return rows


def _why(attempt: Attempt) -> list[str]:
    lines = ["", f"## Why attempt {attempt.number} ended", "", _text(failure_line(attempt))]
    quoted = [_short(evidence.text) for evidence in attempt.evidence[:3]]
    if sum(group.count for group in attempt.errors) > 1:
        quoted += map(_group, attempt.errors[:3])
    lines += _block([*quoted, *map(_group, attempt.stacks[:4])])
    if attempt.action == "stop" and attempt.reason:
        lines += ["", f"Not run again: {_text(attempt.reason)}."]
    return lines


def _group(group: Group) -> str:
    who = (
        f"rank {group.ranks[0]}"
        if group.count == 1 and group.ranks
        else f"{group.count} rank{'s' * (group.count != 1)}"
    )
    return _short(f"{who}: {group.headline}")


def _short(text: str) -> str:
    text = " ".join(text.splitlines())
    return text if len(text) <= _WIDTH else text[: _WIDTH - 3] + "..."


def _text(text: str) -> str:
    """A job's text must not become a link, an image, HTML or a table cell."""
    return re.sub(r"([<|\\])", r"\\\1", " ".join(text.splitlines())).replace("](", "]\\(")


def _block(lines: Iterable[str], language: str = "") -> list[str]:
    body = "\n".join(lines)
    fence = "`" * max(3, *(len(run) + 1 for run in re.findall("`*", body)))
    return ["", fence + language, body, fence] if body else []
