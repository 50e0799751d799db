import itertools
import subprocess
import sys

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.cluster.exchange import Exchange, Pace, Peer
from guarded_run.cluster.messages import Orders, Report, Start
from guarded_run.cluster.spool import Spool
from guarded_run.process.tail import Tail

HOLDER = """
import pathlib, sys
from guarded_run.cluster.exchange import Exchange
Exchange(pathlib.Path(sys.argv[1])).claim("far")
print(flush=True)
sys.stdin.read()
"""


@pytest.fixture
def exchange(tmp_path):
    return Exchange(tmp_path)


def peer_of(exchange, seconds_a_look=1):
    return Peer(exchange, "far", Report, Pace(2), itertools.count(0, seconds_a_look).__next__)


def look(peer, times):
    for _ in range(times):
        peer.look()


def test_a_silent_peer_is_gone_only_once_its_process_has_ended(exchange):
    argv = [sys.executable, "-c", HOLDER, exchange.path]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        exchange.write("far", Report(host="n2"))
        look(peer := peer_of(exchange), 100)
        assert (peer.silence, peer.gone) == (99, False)
    peer.look()
    assert peer.gone


def test_a_lock_that_was_never_seen_held_proves_nothing(exchange):
    (exchange.path / "far.lock").touch()
    exchange.write("far", Report(host="n2"))
    look(peer := peer_of(exchange), 100)
    assert not peer.gone


def test_our_own_suspension_is_not_the_peers_silence(exchange):
    exchange.write("far", Report(host="n2"))
    look(peer := peer_of(exchange, seconds_a_look=3600), 2)
    assert peer.silence < 2


@given(content=st.binary() | st.text('[]{}":,hostbea1 ').map(str.encode) | st.just(b"[" * 100_000))
def test_a_damaged_message_leaves_the_last_good_one(tmp_path_factory, content):
    exchange = Exchange(tmp_path_factory.mktemp("exchange"))
    exchange.write("far", Report(host="n2"))
    look(peer := peer_of(exchange), 1)
    (exchange.path / "far.json").write_bytes(content)
    peer.look()
    assert peer.message == Report(host="n2")


def test_orders_are_private_and_may_hold_any_path(exchange):
    orders = Orders(start=Start(count=1, variables={"GUARDED_RUN_DIR": "/caf\udce9"}))
    exchange.write("head", orders)
    look(peer := Peer(exchange, "head", Orders, Pace(2)), 1)
    assert peer.message == orders
    assert (exchange.path / "head.json").stat().st_mode & 0o777 == 0o600


def test_a_flood_keeps_the_spool_small_and_its_last_words(tmp_path):
    path, spool = tmp_path / "task-1.log", Spool(guards=2048)
    for _ in range(200):
        spool.add(b"x" * 65536)
        spool.flush(path)
    spool.add(b"ValueError: the end\n")
    spool.flush(path, last_words=True)
    assert path.stat().st_size <= 600_000
    assert path.read_bytes().endswith(b"ValueError: the end\n")


def test_emptying_the_spool_loses_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr("guarded_run.cluster.spool.time.monotonic", itertools.count(0, 3).__next__)
    path, spool = tmp_path / "task-1.log", Spool(guards=2048)
    tail, read = Tail([str(path)]), b""
    lines = [b"%d\n" % number * 4000 for number in range(100)]
    for line in [*lines, *[b""] * 9]:
        spool.add(line)
        spool.flush(path)
        tail.discover()
        read += b"".join(data for _, _, data in tail.sweep())
    assert read == b"".join(lines)
    assert path.stat().st_size < len(read) / 2
