import os
import pickle
import socket
import threading

from hypothesis import given
from hypothesis import strategies as st

from guarded_run.probing import collectives, sockets
from guarded_run.probing.processes import Process

REPORT = """\
#0-0 (1f2e3d4c5b6a7988) MISMATCH
  Communicator ranks have different AllReduce operation counts
  3 ranks have launched up to operation 41
  Rank 2 has launched up to operation 40 -- GPU 2 managed by process 4242 on node 127.0.0.1
  Communicator ranks have different Broadcast operation counts
  Rank 1 has launched up to operation 5 -- GPU 1 managed by process 4241 on node 127.0.0.1
  3 ranks have launched up to operation 4
"""


def this_process(**environ):
    process = Process(os.getpid())
    process.environ = environ
    return process


def test_only_a_rank_that_is_behind_lags():
    assert collectives.laggards(REPORT) == {(4242, "127.0.0.1")}


def test_ras_is_asked_only_on_a_port_that_a_rank_holds():
    def answer():
        with server.accept()[0] as client:
            asked.append(client.recv(100))
            client.sendall(REPORT.encode())

    asked = []
    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=answer, daemon=True).start()
        rank = this_process(NCCL_RAS_ADDR=f"localhost:{server.getsockname()[1]}")
        assert collectives.lagging_pids([rank], {}) == set()
        assert collectives.lagging_pids([rank], sockets.connections()) == {4242}
    assert asked == [b"timeout 2\nstatus\n"]


def test_a_flight_record_is_requested_and_read(tmp_path):
    os.mkfifo(tmp_path / "dump3.pipe")
    entries = [
        {"process_group": (group, ""), "collective_seq_id": n} for group, n in [("0", 1), ("1", 7), ("0", 2)]
    ]
    (tmp_path / "trace3").write_bytes(pickle.dumps({"entries": entries}))
    with open(os.open(tmp_path / "dump3.pipe", os.O_RDONLY | os.O_NONBLOCK), "rb") as pipe:
        rank = this_process(
            TORCH_NCCL_DEBUG_INFO_PIPE_FILE=f"{tmp_path}/dump", TORCH_FR_DUMP_TEMP_FILE=f"{tmp_path}/trace"
        )
        collectives.request_flight_record(rank)
        assert pipe.read()
    assert collectives.flight_record(rank, 3, newer_than=0) == {"0": 2, "1": 7}
    assert collectives.flight_record(rank, 3, newer_than=float("inf")) == {}


def test_a_flight_record_cannot_run_code(tmp_path):
    assert collectives.last_collectives(f"cos\nmkdir\n(V{tmp_path}/made\ntR.".encode()) == {}
    assert not (tmp_path / "made").exists()


@given(st.integers(0, 60), st.text(max_size=20))
def test_reports_that_are_cut_short(length, text):
    assert collectives.last_collectives(pickle.dumps({"entries": [], "pad": "x" * 60})[:length]) == {}
    assert collectives.laggards(REPORT[:length] + text) == set()
