import importlib.util
import json
import time

import psutil
import pytest

from guarded_run.errors import UsageError
from guarded_run.records.notifications import WARNINGS_AN_HOUR, Notifier
from guarded_run.records.redaction import Redactor
from guarded_run.settings import Settings
from guarded_run.summary import Summary
from tests.local_server import local_server

TOKEN = "hf_" + "Ab1" * 12


@pytest.fixture(autouse=True)
def empty_place(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("no_proxy", "127.0.0.1")


def notify(messages, **settings):
    """Returns what the user was told."""
    said = []
    notifier = Notifier(Settings(**settings), Redactor(), said.append)
    for kind, title, body in messages:
        notifier.send(kind, title, body, Summary(run_dir="runs/a", notes=[body]))
    notifier.close(120)
    return said


def test_a_service_gets_inert_and_redacted_text():
    body = f"<script>x</script> \x1b[31m{TOKEN} @everyone <!channel>"
    with local_server() as (server, received):
        addresses = f"json://{server}/", f"json://{server}/?format=html"
        assert notify([("gave-up", "run\nfailed", body)], notify=addresses) == []
    plain, html = received
    assert (plain["title"], plain["type"]) == ("run failed", "failure")
    assert (
        plain["message"]
        == "<script>x</script> [redacted] @\u200beveryone <\u200b!channel>\nRun folder: runs/a"
    )
    assert html["message"].startswith("&lt;script&gt;")


def test_a_refusal_is_reported_without_the_address():
    with local_server(status=403) as (server, _):
        [said] = notify([("finished", "t", "b")], notify=(f"json://me:opensesame@{server}/hidden",))
    assert (
        said
        == "notify: a notification was not delivered: address 1 (json://...) was not reached, or refused it"
    )


@pytest.mark.parametrize("address", ["nosuch://opensesame", "opensesame", ""])
def test_a_bad_address_is_refused_without_being_shown(address):
    with pytest.raises(UsageError, match=r"address 1 \(.*\) is not valid") as caught:
        Notifier(Settings(notify=(address,)), Redactor())
    assert "opensesame" not in str(caught.value)


def test_missing_apprise_is_named(monkeypatch):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(UsageError, match=r"guarded-run\[notify\]"):
        Notifier(Settings(notify=("json://127.0.0.1/",)), Redactor())


def test_a_hook_with_bad_syntax_is_refused():
    with pytest.raises(UsageError, match="not a valid shell command"):
        Notifier(Settings(notify_command="echo 'open"), Redactor())


def test_the_hook_gets_the_text_as_data(tmp_path, capfd):
    body = f"$(touch ran) `touch ran` '; touch ran \0{TOKEN}"
    hook = 'cat > stdin; echo "$NOTIFY_KIND $NOTIFY_RUN_DIR $NOTIFY_BODY" | tee variables'
    assert notify([("restart", "t", body)], notify_command=hook) == []
    expected = "$(touch ran) `touch ran` '; touch ran [redacted]"
    message = json.loads((tmp_path / "stdin").read_text())
    assert message["body"] == message["summary"]["notes"][0] == expected
    assert (tmp_path / "variables").read_text() == f"restart runs/a {expected}\n"
    assert not (tmp_path / "ran").exists()
    assert capfd.readouterr() == ("", "")


def test_a_failing_hook_is_reported_redacted():
    [said] = notify([("restart", "t", "b")], notify_command=f"echo refused {TOKEN} >&2; exit 3")
    assert said.endswith("not delivered: refused [redacted]")


def test_warnings_are_limited_but_the_end_is_always_sent(tmp_path):
    notify(
        [("warning", "t", "b")] * 50 + [("finished", "t", "b")], notify_command="echo $NOTIFY_KIND >> kinds"
    )
    assert sorted((tmp_path / "kinds").read_text().split()) == ["finished"] + ["warning"] * WARNINGS_AN_HOUR


def test_a_stuck_delivery_holds_up_nothing_and_is_ended(tmp_path):
    said = []
    hook = "[ $NOTIFY_KIND = finished ] && exec touch done; sleep 600 & echo $! > pid; wait"
    notifier = Notifier(Settings(notify_command=hook), Redactor(), said.append)
    notifier.send("restart", "t", "b", Summary(notes=["x" * 1_000_000]))
    notifier.send("finished", "t", "b", Summary())
    while not ((tmp_path / "done").exists() and (tmp_path / "pid").exists()):
        time.sleep(0.05)
    sleeper = psutil.Process(int((tmp_path / "pid").read_text()))
    assert said == []
    notifier.close(0.5)
    while not said or (sleeper.is_running() and sleeper.status() != psutil.STATUS_ZOMBIE):
        time.sleep(0.05)
    assert said[0].endswith("it took too long")
