import re
import stat

import pytest

from guarded_run.causes import Cause
from guarded_run.judging.findings import Evidence, Group
from guarded_run.views import charts, rank_grid, time_spent
from guarded_run.views.runs import read_run
from tests.views.made_runs import attempt, large_run, write_run


def spans_of(path, attempts):
    return time_spent.spans(read_run(write_run(path, attempts, outcome="succeeded"), 0))


def test_the_time_adds_up(runs):
    attempts = [attempt(1, 1000, (1, 100), tail=30, cause=Cause.STALL), attempt(2, 1200, (81, 180))]
    assert time_spent.totals(spans_of(runs / "a", attempts)) == {
        "training": 180,
        "redone": 20,
        "startup": 20,
        "detection": 30,
        "ending": 5,
        "waiting": 60,
    }


def test_steps_of_an_epoch_are_not_called_redone(runs):
    attempts = [attempt(number, 1000 * number, global_steps=False) for number in (1, 2)]
    assert "redone" not in time_spent.totals(spans_of(runs / "a", attempts))


def test_a_job_with_no_counter_is_not_called_start_up(runs):
    assert time_spent.totals(spans_of(runs / "a", [attempt(steps=None)])) == {"uncounted": 115}


def test_a_week_in_the_queue_does_not_hide_the_work(runs):
    axis = charts.TimeAxis(spans_of(runs / "a", [attempt(1, 1000), attempt(2, 600_000, (101, 200))]))
    assert axis.position(1115) == pytest.approx(48, abs=1)
    assert axis.position(600_000) == pytest.approx(52, abs=1)


def test_thinning_keeps_a_spike():
    axis = charts.TimeAxis([time_spent.Span("training", 0, 20_000, 1)])
    rows = (charts.Row("progress", at, 1, loss=8.0 if at == 12_346 else 1.0) for at in range(20_000))
    [loss] = charts.draw(rows, axis, {1})
    assert loss.path.count("L") < 1300
    assert "L61.73 0.00" in loss.path


def test_damaged_rows_are_passed_over(tmp_path):
    good = b'{"event":"progress","time":5,"attempt":1,"step":7,"loss":null}\n'
    bad = b'\0\0\xff"progress"\n{"event":"progress","time":"x"}\n' + b"[" * 3000 + b'"progress"\n'
    (tmp_path / "events").write_bytes(bad + good + good[:30])
    assert [row.step for row in charts.read_rows(tmp_path / "events")] == [7]


@pytest.mark.parametrize(
    ("ranks", "cells", "culprit_at"), [(2, 2, 1), (1024, 1024, 1023), (16384, 1024, 1023)]
)
def test_the_grid_marks_the_culprit(ranks, cells, culprit_at):
    everyone = Group(ranks, tuple(range(ranks)), "waiting")
    grid = rank_grid.grid(attempt(world_size=ranks, rank=ranks - 1), [everyone])
    assert len(grid.cells) == cells
    assert [index for index, cell in enumerate(grid.cells) if cell.kind == "culprit"] == [culprit_at]


def test_the_page_is_private_and_refers_to_nothing_outside(runs, show):
    page = large_run(runs / "a") / "report.html"
    assert show("report").out == "guarded-runs/a/report.html\n"
    assert stat.S_IMODE(page.stat().st_mode) == 0o600
    text = page.read_text()
    assert not re.search(r'<script|<link|src=|url\(|href="[^#]|style=', text)
    for part in "Where the time went", "+ --micro-batch-size 2", "next_batch (data.py:77)", "line 90210":
        assert part in text


def test_a_record_that_was_not_redacted_is_still_shown_safely(runs, show):
    evil = '"><script>x</script>\x1b[2J\u202e hf_' + "Ab1" * 12
    texts = {
        "headline": evil,
        "host": evil,
        "job_id": evil,
        "reason": evil,
        "command": [evil],
        "advice": [evil],
    }
    lists = {"evidence": [Evidence(1, evil)], "stacks": [Group(1, (1,), evil, (evil,))]}
    failed = attempt(cause=Cause.USER_ERROR, rank=1, **texts, **lists)
    write_run(runs / "a", [failed, failed], outcome="failed", notes=[evil], next_command=evil)
    page = show("report", "-o", "-").out
    assert "<script" not in page
    for words in ["status"], ["status", "a"], ["status", "--json"], ["stacks"], ["report", "-o", "-"]:
        text = show(*words).out
        assert "[redacted]" in text
        assert not re.search(r"Ab1|\x1b|\u202e|\\u001b", text)


def test_an_unwritable_place_is_named(runs, show):
    write_run(runs / "a")
    assert "cannot write nowhere/r.html" in show("report", "-o", "nowhere/r.html", code=125).err
