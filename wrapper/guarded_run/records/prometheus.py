"""A run's metrics, in the text format that node_exporter's textfile collector reads."""

from collections import Counter
from typing import get_args

from guarded_run.causes import Cause
from guarded_run.judging.verdicts import State
from guarded_run.summary import Attempt, Outcome, Summary

_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


def render(summary: Summary) -> str:
    """`summary` must be redacted already. A value that is not known is left out."""
    run_id = summary.run_id.translate(_ESCAPES)
    lines = []

    def metric(name: str, meaning: str, value: float | dict[str, int] | None, label: str = "") -> None:
        if value is None:
            return
        name = f"guarded_run_{name}"
        lines.append(f"# HELP {name} {meaning}")
        lines.append(f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}")
        if isinstance(value, dict):
            lines.extend(f'{name}{{run="{run_id}",{label}="{key}"}} {int(n)}' for key, n in value.items())
        else:
            lines.append(f'{name}{{run="{run_id}"}} {_number(value)}')

    attempt = summary.attempts[-1] if summary.attempts else Attempt(number=0, command=[])
    verdict = summary.verdict if summary.outcome == "running" else None
    causes = Counter(past.cause for past in summary.attempts)
    outcomes = {outcome: outcome == summary.outcome for outcome in get_args(Outcome)}
    states = {state: verdict is not None and state == verdict.state for state in get_args(State)}
    # Each cause is there from 0, or increase() would miss its first time.
    ends = {cause.value: causes[cause] for cause in Cause if cause != Cause.NONE}

    metric("outcome", "1 for the run's present outcome.", dict(outcomes), "outcome")
    metric("verdict", "1 for the present verdict on a running job.", dict(states), "state")
    metric("attempts_total", "Attempts started.", len(summary.attempts))
    metric("interruptions_total", "Attempts that ended early, by cause.", ends, "cause")
    metric("step", "The newest training step.", attempt.last_step)
    metric("target_step", "The step at which training ends.", attempt.total_steps)
    metric("steps_per_second", "The rate of training.", attempt.rate)
    metric("loss", "The newest loss.", attempt.loss)
    metric("checkpoint_step", "The step of this attempt's newest checkpoint.", attempt.checkpoint_step)
    metric("last_step_timestamp_seconds", "When the step last advanced.", attempt.last_step_at)
    metric("deadline_timestamp_seconds", "When the time limit ends.", summary.deadline)
    metric("heartbeat_timestamp_seconds", "When the guard last wrote its records.", summary.updated_at)
    metric("exit_code", "The guard's exit code.", summary.exit_code)
    return "\n".join(lines) + "\n"


def _number(value: float) -> str:
    return {"nan": "NaN", "inf": "+Inf", "-inf": "-Inf"}.get(repr(value), repr(value))
