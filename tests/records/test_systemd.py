import os
import socket
import uuid

import pytest

from guarded_run.records.systemd import Notifier


@pytest.fixture
def manager():
    """A socket like systemd's, and the environment of a service that reports to it."""
    name = f"guarded-run-test-{uuid.uuid4()}"
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind(f"\0{name}")
        listener.setblocking(False)
        yield listener, {"NOTIFY_SOCKET": f"@{name}"}


def received(listener):
    messages = []
    while True:
        try:
            messages.append(listener.recv(4096).decode())
        except BlockingIOError:
            return messages


def test_a_service_reports_its_life(manager):
    listener, environ = manager
    notifier = Notifier(environ | {"WATCHDOG_USEC": "600000000", "WATCHDOG_PID": str(os.getpid())})
    notifier.ready()
    for _ in range(3):
        notifier.status("step 4")
        notifier.watchdog()
    notifier.stopping()
    assert received(listener) == ["READY=1", "STATUS=step 4", "WATCHDOG=1", "STOPPING=1"]


def test_job_text_cannot_become_a_command(manager):
    listener, environ = manager
    Notifier(environ).status("\x1b[31mfailed\nMAINPID=1\udcff")
    assert received(listener) == ["STATUS=failed MAINPID=1?"]


@pytest.mark.parametrize(
    "watchdog", [{}, {"WATCHDOG_USEC": "x"}, {"WATCHDOG_USEC": "9", "WATCHDOG_PID": "0"}]
)
def test_no_beat_unless_this_process_is_watched(manager, watchdog):
    listener, environ = manager
    Notifier(environ | watchdog).watchdog()
    assert received(listener) == []


def test_a_manager_that_does_not_read_cannot_block_the_service(manager):
    listener, environ = manager
    notifier = Notifier(environ)
    for step in range(2000):
        notifier.status(f"step {step}")
    assert received(listener)[0] == "STATUS=step 0"
    notifier.status("step 1999")
    assert received(listener) in (["STATUS=step 1999"], [])


def test_a_message_that_could_not_be_sent_is_sent_again(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    notifier = Notifier({"NOTIFY_SOCKET": "/proc/self/cwd/notify"})  # short, however long tmp_path is
    notifier.status("waiting")
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as listener:
        listener.bind("notify")
        listener.setblocking(False)
        notifier.status("waiting")
        assert received(listener) == ["STATUS=waiting"]
