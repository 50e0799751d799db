import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.cli.main import main

STEPS = "".join(f"{10 * step}\tstep {step}/100 loss 2.0\n" for step in range(1, 4))
CHATTER = "".join(f"{at}\t[telemetry] heartbeat {at // 60}\n" for at in range(60, 9000, 60))


@pytest.fixture
def replay(tmp_path, capsys, monkeypatch):
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path))

    def run(content, *options, name="trace.tsv"):
        path = tmp_path / name
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        code = main(["replay", str(path), "--json", *options])
        out, error = capsys.readouterr()
        if code:
            assert code == 125 and error.count("\n") == 1
            return error
        return [(each["action"], round(each["at"])) for each in json.loads(out)["verdicts"]]

    return run


def test_logging_does_not_keep_a_dead_job_alive(replay):
    (warning, _), kill = replay(STEPS + CHATTER)
    assert (warning, kill) == ("warn", ("kill", 3630))


def test_a_job_with_no_counter_is_never_ended(replay):
    assert replay(CHATTER) == []


def test_the_stall_timeout_can_be_tried(replay):
    assert replay(STEPS + CHATTER, "--stall-timeout", "100s") == [("kill", 130)]


@pytest.mark.parametrize("start", ["\ufeff", "seconds\tline\n", "# a note\n\n"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_files_as_people_save_them(replay, start, newline):
    assert replay((start + STEPS + CHATTER).replace("\n", newline))[-1] == ("kill", 3630)


def test_times_may_be_dates_and_gaps_may_be_huge(replay):
    trace = "1700000000\tstep 1/9 loss 1.0\n1700000010\tstep 2/9 loss 1.0\n999999999999\tbye\n"
    assert replay(trace)[-1] == ("kill", 1700003610)
    assert replay("0\thello\n999999999999\tbye\n") == []


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "no timed row"),
        (STEPS.replace("\t", ","), "no timed row"),
        (STEPS.encode("utf-16"), "UTF-8"),
        (STEPS + "1,5\tline\n", "line 4: no time"),
        (STEPS.replace("\n", "\r"), "carriage return"),
        ("500\ta\n10\tb\n", "line 2: the time goes back"),
    ],
)
def test_bad_traces_get_one_line(replay, content, cause):
    assert cause in replay(content)


def test_a_journal_that_was_cut_short_is_read_as_far_as_it_goes(replay):
    signs = {"has_counter": True, "steps_begun": True, "advanced_at": 1.0}
    rows = [{"event": "attempt-started"}, *({"event": "look", "at": at, "signs": signs} for at in (1, 4000))]
    journal = "".join(json.dumps(row) + "\n" for row in rows)
    assert replay(journal + '{"event": "lo', name="events.jsonl") == [("kill", 4000)]
    assert "records no attempt" in replay("", name="events.jsonl")


def test_a_folder_that_is_no_run(tmp_path, capsys):
    assert main(["replay", str(tmp_path)]) == 125
    assert "give a run folder or a trace" in capsys.readouterr().err


@given(st.lists(st.sampled_from([b"1", b"9e9", b".", b"\t", b"\n", b"\r", b"step 3", b"\xff", b"-", b"nan"])))
def test_any_bytes_give_verdicts_or_a_message(replay, pieces):
    assert isinstance(replay(b"".join(pieces)), list | str)
