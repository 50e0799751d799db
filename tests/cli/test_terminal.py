import io
import sys
import time

import pytest

from guarded_run.cli.terminal import painter, progress_bar


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.fixture(autouse=True)
def plain_environment(monkeypatch):
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.delenv("NO_COLOR", raising=False)


def test_colour_on_a_terminal():
    assert painter(Terminal())("failed", "red") == "\x1b[31mfailed\x1b[0m"


def test_no_colour_in_a_pipe():
    assert painter(io.StringIO())("failed", "red") == "failed"


@pytest.mark.parametrize(("name", "value"), [("NO_COLOR", "1"), ("TERM", "dumb")])
def test_no_colour_where_it_is_declined(monkeypatch, name, value):
    monkeypatch.setenv(name, value)
    assert painter(Terminal())("failed", "red") == "failed"


@pytest.mark.parametrize(("stream", "shown"), [(Terminal, True), (io.StringIO, False)])
def test_long_work_shows_a_bar_on_a_terminal_only(monkeypatch, stream, shown):
    monkeypatch.setattr(sys, "stderr", stream())
    with progress_bar(1000) as advance:
        time.sleep(0.6)
        advance(500)
    assert ("reading:  50%" in sys.stderr.getvalue()) is shown
