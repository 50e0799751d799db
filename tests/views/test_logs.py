import time
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guarded_run.records.redaction import Redactor
from guarded_run.views.output import made_safe
from tests.views.made_runs import attempt, write_run

TOKEN = "hf_" + "Ab1" * 12
KEY = "-----BEGIN PRIVATE KEY-----\nMIIEvQIBADAN\nBgkqhkiG9w0B\n-----END PRIVATE KEY-----"


def keep(run, files):
    for name, text in files.items():
        (run / name).parent.mkdir(exist_ok=True)
        with (run / name).open("ab") as file:
            file.write(text.encode())


@pytest.fixture
def run(runs):
    path = write_run(runs / "a", [attempt(1), attempt(2)], outcome="succeeded")
    keep(path, {"attempt-1/output.log": "one\ntwo\n", "attempt-1/rank-1.log": "two\n"})
    keep(path, {f"attempt-2/output.log{part}": f"part{part}\n" for part in ("", ".9", ".10")})
    return path


def test_attempts_and_parts_come_in_order(run, show):
    out, err = show("logs", run)
    assert out.split() == ["one", "two", "part", "part.9", "part.10"]
    assert [line.split()[1] for line in err.splitlines()] == ["attempt", "attempt", "output"]


def test_one_attempt_or_rank(run, show):
    assert show("logs", run, "--attempt", 1) == ("one\ntwo\n", "")
    assert show("logs", run, "--rank", 1).out == "two\n"


@pytest.mark.parametrize("count", range(7))
def test_the_last_lines(run, show, count):
    everything = show("logs", run).out.splitlines()
    assert show("logs", run, "-n", count).out.splitlines() == everything[max(len(everything) - count, 0) :]


def test_a_wrong_choice_names_the_right_ones(run, show):
    assert "choose from 1-2" in show("logs", run, "--attempt", 3, code=125).err
    assert "choose from 1" in show("logs", run, "--rank", 0, code=125).err
    assert "leave out --rank" in show("logs", run, "--attempt", 2, "--rank", 0, code=125).err


def test_output_needs_no_summary(run, show):
    (run / "summary.json").write_text("{")
    assert show("logs", run, "--attempt", 1).out == "one\ntwo\n"


def test_escapes_and_secrets_show_only_on_request(run, show):
    text = f"\x1b]52;c;ZXZpbA==\x07\x1b[31m{TOKEN[:9]}\x1b[0m{TOKEN[9:]}\r\n10%\r20%\n"
    keep(run, {"attempt-3/output.log": text})
    assert show("logs", run, "--attempt", 3).out == "[redacted]\n10%\n20%\n"
    assert show("logs", run, "--attempt", 3, "--raw").out == text


def test_following_goes_through_parts_and_restarts_and_ends_with_the_run(runs, show, monkeypatch):
    run = write_run(runs / "a", [attempt(tail=None)])
    writes = [
        {"attempt-1/output.log": f"a\n{TOKEN[:10]}"},
        {"attempt-1/output.log": f"{TOKEN[10:]}\n", "attempt-1/output.log.1": "cut short"},
        {"attempt-2/output.log": "b\n"},
    ]

    def meanwhile(_seconds):
        keep(run, writes.pop(0))
        if not writes:
            write_run(run, [attempt(1), attempt(2)], outcome="succeeded")

    monkeypatch.setattr(time, "sleep", meanwhile)
    assert show("logs", run, "-f").out == "a\n[redacted]\ncut short\nb\n"


@settings(derandomize=True, max_examples=100, deadline=None)
@given(st.lists(st.integers(0, 200), max_size=8))
def test_any_chunking_gives_the_same_text(cuts):
    data = f"caf\u00e9 {TOKEN}\r\n\r1%\r2%\n{KEY}\n\x1b[1mend".encode()
    edges = [0, *sorted(cuts), len(data)]
    pieces = (data[start:end] for start, end in pairwise(edges))
    text = b"".join(made_safe(pieces, Redactor(), redraw=True)).decode()
    assert text == "caf\u00e9 [redacted]\n\r1%\r2%\n[redacted]\nend\n"


def test_an_endless_line_is_not_held_in_memory():
    pieces = list(made_safe([b"x" * 300_000] * 30, Redactor(), redraw=False))
    assert sum(map(len, pieces)) == 9_000_001
    assert max(map(len, pieces)) < 2_000_000
