import json
import os
import subprocess
import time

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec.structs import replace

from guarded_run.causes import Cause
from guarded_run.judging.verdicts import Verdict
from guarded_run.records.liveness import this_guard
from guarded_run.views.runs import list_runs
from guarded_run.views.status import overview
from tests.views.made_runs import attempt, large_run, write_run


def live(path, **fields):
    going = attempt(1, time.time() - 110, tail=None, total_steps=1000, rate=0.5)
    return write_run(path, [going], **fields)


def test_a_failure_says_why_and_what_to_do(runs, show):
    large_run(runs / "4711", ranks=12)
    for text in show("status").out, show("status", "4711").out:
        assert "Failed at step 31,250 of 50,000: gpu-hardware (rank 8 on gpu-085)." in text
        assert "uncorrectable ECC error" in text
        assert "Submit it again without gpu-085." in text
        assert "\x1b" not in text
        assert len(text.splitlines()) < 25


def test_the_eta_is_set_against_the_walltime(runs, show):
    live(runs / "slow", deadline=time.time() + 600)
    assert show("status").out.splitlines()[1].split()[:6] == [
        "slow",
        "train.py",
        "running",
        "100/1,000",
        "2s/step",
        "30m!",
    ]
    assert "will not finish within the walltime" in show("status", "slow").out
    data = json.loads(show("status", "slow", "--json").out)
    assert (data["outcome"], data["state"], data["eta_seconds"]) == ("running", "running", 1800)


def test_a_counter_that_starts_over_gives_no_eta(runs, show):
    write_run(runs / "a", [attempt(tail=None, total_steps=1000, rate=1.0, global_steps=False)])
    assert json.loads(show("status", "a", "--json").out)["eta_seconds"] is None


def test_a_stuck_job_shows_the_verdict_and_the_time_left(runs, show):
    verdict = Verdict(state="deadlocked", reason="all wait in a collective", seconds_left=7200)
    live(runs / "a", verdict=verdict)
    assert show("status").out.splitlines()[1].split()[2] == "stuck"
    assert "deadlocked: all wait in a collective (limit in " in show("status", "a").out


@pytest.mark.parametrize(
    ("state", "label"), [("working", "running"), ("idle", "paused"), ("unseen", "paused")]
)
def test_only_a_job_that_works_has_an_eta(runs, show, state, label):
    live(runs / "a", verdict=Verdict(state=state))
    data = json.loads(show("status", "a", "--json").out)
    assert (data["label"], data["eta_seconds"] is not None) == (label, label == "running")


def test_the_list_fits_a_narrow_terminal(runs):
    live(runs / "20270102-160630-526e", deadline=time.time() + 600)
    large_run(runs / "20270102-160630-eb48", ranks=12)
    lines = list(overview(*list_runs(None, time.time()), lambda text, style: text, 80))
    assert max(map(len, lines)) <= 80
    assert "gpu-hardwar" in lines[2]


@pytest.mark.parametrize(("age", "state"), [(100, "running"), (200, "lost"), (-500, "running")])
def test_a_guard_on_another_host_is_judged_by_its_heartbeat(runs, show, age, state):
    live(runs / "a", updated_at=time.time() - age)
    assert json.loads(show("status", "a", "--json").out)["state"] == state


def test_a_guard_on_this_host_is_judged_by_its_process(runs, show):
    with subprocess.Popen(["true"]) as ended:
        pass
    me = this_guard()
    live(runs / "alive", guard=me)
    live(runs / "suspended", guard=me, updated_at=time.time() - 1000)
    live(runs / "killed", guard=replace(me, pid=ended.pid))
    live(runs / "recycled", guard=replace(me, started_at=me.started_at - 60))
    live(runs / "container", guard=replace(me, pid=ended.pid, pid_space="another"))
    labels = {run["run_id"]: run["label"] for run in json.loads(show("status", "--json").out)["runs"]}
    assert labels.pop("container") == "running"
    assert labels == {"alive": "running", "suspended": "silent", "killed": "lost", "recycled": "lost"}


def test_live_runs_come_first_and_old_ones_are_counted(runs, show):
    live(runs / "live")
    for index in range(40):
        ended = attempt(1, 1000 + index, cause=Cause.USER_ERROR if index < 3 else Cause.NONE)
        write_run(runs / f"old-{index}", [ended], outcome="failed" if index < 3 else "succeeded")
    lines = show("status").out.splitlines()
    assert [line.split()[0] for line in lines[1:3]] == ["live", "old-39"]
    assert lines[-1] == "25 older runs (3 ended badly): add --all"
    assert "old-0 " in show("status", "--all").out


def test_runs_started_elsewhere_are_listed_once(runs, tmp_path, show):
    links = tmp_path / "state/guarded-run/runs"
    links.mkdir(parents=True)
    (links / "1").symlink_to(live(tmp_path / "far/away"))
    (links / "2").symlink_to(live(runs / "here"))
    (links / "3").symlink_to(tmp_path / "deleted")
    assert sorted(run["run_id"] for run in json.loads(show("status", "--json").out)["runs"]) == [
        "away",
        "here",
    ]
    assert show("status", "away").out.startswith("away: Running at step 100 of 1,000.")


@pytest.mark.parametrize("content", [b"", b'{"outcome": "runn', b"[]", b"\xff", b'{"updated_at": 1e300}'])
def test_a_damaged_summary_is_named_and_hides_no_other_run(runs, show, content):
    live(runs / "good")
    (live(runs / "bad") / "summary.json").write_bytes(content)
    listing = show("status").out
    assert "good  train.py  running" in listing
    assert "Passed over: guarded-runs/bad/summary.json is damaged" in listing
    for subcommand in "status", "report", "stacks":
        assert "is damaged" in show(subcommand, "bad", code=125).err


def test_nothing_to_show(tmp_path, show):
    assert "No runs yet" in show("status").out
    assert json.loads(show("status", "--json").out) == {"runs": [], "damaged": []}
    assert "neither a run folder" in show("status", "typo", code=125).err
    assert "holds no run folders" in show("status", tmp_path, code=125).err
    assert "no runs" in show("report", code=125).err


def test_odd_folder_names(runs, show):
    live(runs / "a").rename(runs / os.fsdecode(b"\xff \x1b[2Jb"))
    assert show("status").out.splitlines()[1].startswith("? b  train.py  running")


def test_watching_ends_with_the_run(runs, show, monkeypatch):
    live(runs / "a")
    monkeypatch.setattr(time, "sleep", lambda _: write_run(runs / "a", [attempt()], outcome="succeeded"))
    lines = show("status", "a", "--watch", "--json").out.splitlines()
    assert [json.loads(line)["state"] for line in lines] == ["running", "succeeded"]


times = st.floats(0, 9e10)
counts = st.none() | st.integers(-5, 10**30)
numbers = st.none() | st.floats(allow_nan=False, allow_infinity=False)
odd_attempts = st.fixed_dictionaries(
    {"number": st.integers(0, 3), "started_at": times, "cause": st.sampled_from(Cause)}
    | dict.fromkeys(("first_step_at", "last_step_at", "ended_at"), st.none() | times)
    | dict.fromkeys(("first_step", "last_step", "total_steps", "world_size", "rank"), counts)
    | dict.fromkeys(("loss", "rate"), numbers)
)


@settings(derandomize=True, max_examples=40, deadline=None, suppress_health_check=list(HealthCheck))
@given(st.lists(odd_attempts, max_size=3), st.sampled_from(["running", "failed", "succeeded", "requeued"]))
def test_any_numbers_can_be_shown(runs, show, attempts, outcome):
    write_run(runs / "a", [attempt(**fields) for fields in attempts], outcome=outcome, updated_at=time.time())
    assert show("status").out.splitlines()[1].startswith("a ")
    assert show("status", "a").out.startswith("a: ")
    assert show("report", "a", "-o", "-").out.endswith("</html>")
