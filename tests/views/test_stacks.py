import json
import time

import msgspec
import pytest

from guarded_run.errors import UsageError
from guarded_run.judging.findings import Group
from guarded_run.records.files import replace_file
from guarded_run.views.stacks import request_stacks
from tests.views.made_runs import attempt, large_run, write_run


def test_a_live_run_is_asked_and_an_old_answer_is_not_taken(runs, show, monkeypatch):
    run = write_run(runs / "a", [attempt(tail=None)])
    replace_file(run / "stacks.json", msgspec.json.encode([Group(1, (0,), "old")]))

    def answer(_seconds):
        (run / "stacks.request").unlink()
        groups = [Group(1, (2,), "sleeping\x1b[2J", ("main (a.py:1)",)), Group(3, (0, 1, 3), "waiting")]
        replace_file(run / "stacks.json", msgspec.json.encode(groups))

    monkeypatch.setattr(time, "sleep", answer)
    assert show("stacks").out == "rank 2: sleeping\n    main (a.py:1)\n\n3 ranks (0-1, 3): waiting\n"


def test_no_answer_is_said_and_the_request_is_withdrawn(runs):
    run = write_run(runs / "a", [attempt(tail=None)])
    with pytest.raises(UsageError, match="did not answer"):
        request_stacks(run, 0.1)
    assert not (run / "stacks.request").exists()


def test_an_ended_run_shows_what_was_saved(runs, show):
    out, err = show("stacks", large_run(runs / "a", ranks=12), "--json")
    assert [group["count"] for group in json.loads(out)["groups"]] == [1, 11]
    assert json.loads(out)["live"] is False
    assert "saved as attempt 2 ended" in err
    assert "saved no stacks" in show("stacks", write_run(runs / "b", outcome="failed"), code=125).err
