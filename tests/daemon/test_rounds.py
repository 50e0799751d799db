"""Exactly once, one query, and a registry that outlives damage."""

import itertools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from guarded_run.daemon.rounds import MOST_TRIES
from tests.daemon.office import ROW, Office
from tests.support import GUARD, wait_for

EFFECTS = ("os.rename", "os.remove", "subprocess.Popen", "fcntl.flock", "open")


def lose_job(office):
    office.guard_runs()
    office.job_is("NODE_FAIL")


def round_killed_at(office, effect_number):
    """Runs a round in a child that dies just before that effect. False if the round had fewer."""
    if (child := os.fork()) == 0:
        left = itertools.count(effect_number, -1)

        def die_in_time(event, arguments):
            is_reading = event == "open" and not arguments[2] & (os.O_WRONLY | os.O_RDWR)
            if event in EFFECTS and not is_reading and next(left) == 0:
                os.kill(os.getpid(), signal.SIGKILL)

        try:
            sys.addaudithook(die_in_time)
            office.round()
        finally:
            os._exit(0)
    return os.waitpid(child, 0)[1] != 0


def test_a_daemon_killed_before_any_one_of_its_effects_submits_exactly_once(office, monkeypatch):
    lose_job(office)
    office.round()  # so that no child has to import or compile anything
    for moment in itertools.count():
        fresh = Office(office.path / str(moment), monkeypatch)
        fresh.submit()
        lose_job(fresh)
        was_killed = round_killed_at(fresh, moment)
        for _ in range(3):
            fresh.round()
        summary = fresh.summary
        assert (len(fresh.submissions), len(summary.attempts), summary.outcome) == (2, 1, "requeued"), moment
        if not was_killed:
            break
    assert moment > 25


def test_an_sbatch_that_outlives_its_daemon_is_waited_for(office):
    lose_job(office)
    (office.slurm / "slow").touch()
    daemon = subprocess.Popen([GUARD, "daemon"])
    wait_for(lambda: (office.slurm / "calls").read_text().count("sbatch") == 3)  # the second was a trial
    daemon.kill()
    daemon.wait()
    for _ in range(3):
        assert office.round().again_in == 1
    (office.slurm / "slow").unlink()
    wait_for(
        lambda: len(office.submissions) == 2 and any(map(os.path.getsize, office.path.glob("**/*.1.1.out")))
    )
    office.job_is(None, "2")  # cancelled and forgotten, so only the receipt tells
    for _ in range(3):
        office.round()
    assert len(office.submissions) == 2 and not office.is_watched


def test_a_job_whose_answer_was_lost_is_found_by_its_token(office):
    lose_job(office)
    (office.slurm / "lose-answer").touch()
    for _ in range(4):
        office.round()
    assert len(office.submissions) == 2
    assert office.registry.entries(print)[0].tickets[1].batches == ["2"]


@pytest.mark.parametrize(("rounds", "expected"), [(4, ("requeued", 2)), (2 * MOST_TRIES + 2, ("stopped", 1))])
def test_a_refusal_is_retried_but_not_for_ever(office, rounds, expected):
    lose_job(office)
    (office.slurm / "refuse").touch()
    for _ in range(rounds):
        office.round()
    (office.slurm / "refuse").unlink()
    for _ in range(3):
        office.round()
    assert (office.summary.outcome, len(office.submissions)) == expected
    assert any("QOSMaxSubmit" in line for line in office.said)


def test_rounds_that_no_lock_keeps_apart_still_submit_once(office, monkeypatch):
    monkeypatch.setattr("guarded_run.daemon.rounds._LATE_ARRIVAL", 60)
    lose_job(office)
    office.guard_runs(resumable=True)
    threads = [threading.Thread(target=office.round) for _ in range(4)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    office.round()
    assert len(office.submissions) == 2


def test_a_thousand_jobs_take_one_query(office):
    (entry,) = office.registry.entries(print)
    for number in range(2, 1001):
        twin = replace(entry, name=f"job{number}", tickets=[replace(entry.tickets[0], batches=[str(number)])])
        office.registry.folder(twin.name).mkdir()
        text = (office.registry.folder(entry.name) / "entry.json").read_text()
        (office.registry.folder(twin.name) / "entry.json").write_text(
            text.replace(entry.name, twin.name).replace('["1"]', f'["{number}"]')
        )
    rows = (ROW.format(id=number, state="RUNNING", comment="(null)") for number in range(1, 1001))
    (office.slurm / "queue").write_text("".join(rows))
    (office.slurm / "calls").write_text("")
    assert office.round().watched == 1000
    assert ((office.slurm / "calls").read_text(), office.said) == ("squeue\n", [])


@pytest.mark.parametrize("trouble", ["down", "cluster"])
def test_nothing_is_concluded_from_a_scheduler_that_is_down_or_is_another(office, trouble):
    office.guard_runs()
    office.job_is(None)
    (office.slurm / trouble).write_text("other")
    office.round()
    assert office.summary.outcome == "running" and office.is_watched


def test_the_stored_environment_is_private_and_goes_with_the_job(office):
    (folder,) = office.registry.path.iterdir()
    assert [path.stat().st_mode & 0o077 for path in (folder, folder / "submission.json")] == [0, 0]
    office.job_is("COMPLETED")
    office.round()
    assert not office.is_watched and not list(office.path.glob("guarded-runs/.submitted/2*"))


def test_an_entry_of_a_newer_format_is_left_and_costs_no_other(office):
    lose_job(office)
    (office.registry.path / "newer").mkdir()
    (office.registry.path / "newer" / "entry.json").write_text('{"format": 2}')
    assert office.round().troubles == 1
    assert "format 2; upgrade" in office.said[0] and len(office.submissions) == 2
    assert (office.registry.path / "newer" / "entry.json").exists()


def test_an_entry_of_format_1_stays_readable(office):
    site = {"scheduler": "slurm", "place": "lab", "programs": str(office.slurm)}
    stored = {"format": 1, "name": "old", "site": site, "mailbox": "/none/old", "fingerprint": "f"}
    stored |= {"submitted_at": 1.0, "tickets": [{"token": "old", "batches": ["1"]}]}
    (office.registry.path / "old").mkdir()
    (office.registry.path / "old" / "entry.json").write_text(json.dumps(stored))
    assert (office.round().watched, office.said) == (2, [])


def test_no_damage_to_an_entry_stops_a_round(office):
    (path,) = office.registry.path.glob("*/entry.json")
    whole = path.read_bytes()

    @given(st.integers(0, len(whole)), st.integers(0, 20), st.binary(max_size=4))
    def check(start, length, filler):
        path.write_bytes(whole[:start] + filler + whole[start + length :])
        complaints = []
        assert len(office.registry.entries(complaints.append)) + len(complaints) == 1

    check()


def test_the_service_notifies_systemd_is_alone_and_ends_on_term(office):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as manager:
        manager.bind(f"\0guarded-run-{os.getpid()}-{time.time()}")
        manager.settimeout(60)
        env = os.environ | {
            "NOTIFY_SOCKET": "@" + manager.getsockname()[1:].decode(),
            "WATCHDOG_USEC": "1000000",
        }
        daemon = subprocess.Popen([GUARD, "daemon"], env=env)
        try:
            heard = [manager.recv(99).decode() for _ in range(4)]
            second = subprocess.run([GUARD, "daemon"], capture_output=True, text=True, timeout=60)
        finally:
            daemon.terminate()
        while (last := manager.recv(99)) == b"WATCHDOG=1":
            pass
    assert heard == ["READY=1", "STATUS=watching 1 job(s)", "WATCHDOG=1", "WATCHDOG=1"]
    assert (second.returncode, second.stderr) == (
        125,
        "guarded-run: your daemon is already running on this machine\n",
    )
    assert (last, daemon.wait(60)) == (b"STOPPING=1", 0)
