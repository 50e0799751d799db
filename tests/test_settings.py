import signal

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.durations import format_duration, parse_duration
from guarded_run.errors import UsageError
from guarded_run.settings import Settings
from guarded_run.settings_sources import TABLES, fields, load_settings
from tests.support import ROOT


@pytest.fixture(autouse=True)
def apart(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))


@pytest.mark.parametrize(
    ("text", "seconds"),
    [
        ("90s", 90),
        ("10m", 600),
        ("2h", 7200),
        ("1h30m", 5400),
        ("01:30:00", 5400),
        ("1-00:00:05", 86405),
        (" 0.5S ", 0.5),
    ],
)
def test_times(text, seconds):
    assert parse_duration(text) == seconds


@pytest.mark.parametrize("text", ["", "10", "10:00", "-5s", "1h30", "soon", "1e9s", "00:61:00"])
def test_unclear_times_are_refused(text):
    with pytest.raises(UsageError, match="90s, 10m"):
        parse_duration(text)


@given(st.integers(0, 10**7))
def test_a_printed_time_reads_back(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05)


@given(st.text("0123456789dhms:-. ", max_size=12))
def test_any_text_is_a_time_or_a_clear_error(text):
    try:
        assert parse_duration(text) >= 0
    except UsageError as error:
        assert "is not a time" in str(error)


def test_each_source_beats_the_next(tmp_path):
    (tmp_path / "site.toml").write_text(
        'max_restarts = 1\nmax_requeues = 1\ncleanup = "site"\nwalltime = "1h"\nobserve = true'
    )
    (tmp_path / "xdg/guarded-run").mkdir(parents=True)
    (tmp_path / "xdg/guarded-run/guarded-run.toml").write_text(
        'max_restarts = 2\nmax_requeues = 2\ncleanup = "user"\nwalltime = "2h"'
    )
    (tmp_path / "guarded-run.toml").write_text('max-restarts = 3\nmax-requeues = 3\ncleanup = "project"')
    environ = {
        "GUARDED_RUN_SITE_CONFIG": "site.toml",
        "GUARDED_RUN_MAX_RESTARTS": "4",
        "GUARDED_RUN_MAX_REQUEUES": "4",
    }
    expected = Settings(max_restarts=5, max_requeues=4, cleanup="project", walltime=7200, observe=True)
    assert load_settings({"max_restarts": "5"}, environ=environ) == expected


def test_a_file_saved_on_windows(tmp_path):
    (tmp_path / "a.toml").write_bytes(
        b'\xef\xbb\xbfcheckpoint_signal = "sigusr1"\r\nfollow = "x.log"\r\nwalltime = 01:30:00\r\n'
    )
    assert load_settings(config="a.toml") == Settings(
        checkpoint_signal=signal.SIGUSR1, follow=("x.log",), walltime=5400
    )


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"max_restart = 1", "did you mean max_restarts"),
        (b"max_restarts = -1", "0 or more"),
        (b"max_restarts = true", "not a count"),
        (b'idle_limit = "ten"', "idle_limit: 'ten' is not a time"),
        (b"walltime = 0", "above zero"),
        (b'observe = "maybe"', "valid: 1, true"),
        (b'checkpoint_signal = "KILL"', "try USR1"),
        (b"cleanup = 3", "Expected `str"),
        (b"observe = ", "not valid TOML"),
        ("observe = true".encode("utf-16"), "save it as UTF-8"),
        (b"#" * (2 << 20), "at most 1 MiB"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_gets_one_line(tmp_path, content, message):
    (tmp_path / "guarded-run.toml").write_bytes(content)
    with pytest.raises(UsageError, match=message) as raised:
        load_settings()
    assert str(raised.value).startswith("guarded-run.toml")
    assert "\n" not in str(raised.value)


def test_a_misspelt_variable_is_refused():
    with pytest.raises(UsageError, match="did you mean GUARDED_RUN_MAX_RESTARTS"):
        load_settings(environ={"GUARDED_RUN_MAX_RESTART": "1"})


def test_the_annotated_file_and_the_manual_cover_every_setting():
    example = ROOT / "config/guarded-run.toml"
    assert load_settings(config=str(example)) == Settings()
    for name in fields():
        assert name in example.read_text()
        assert name in TABLES or f"--{name.replace('_', '-')}" in (ROOT / "docs/settings.md").read_text()
