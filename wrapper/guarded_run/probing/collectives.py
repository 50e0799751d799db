"""What NCCL and PyTorch know of the collectives that each rank has launched.

On a GPU, ranks that wait for a missing collective often have equal stacks, and only the counts differ.
"""

import contextlib
import io
import os
import pickle
import re
import socket
import time
from collections.abc import Mapping, Sequence
from typing import NoReturn

import msgspec

from guarded_run.judging.samples import GpuSample, RankSample
from guarded_run.probing import sockets
from guarded_run.probing.processes import Process
from guarded_run.probing.sockets import Connection

_STILL_SECONDS = 5.0
_RAS_PORT = "28028"
_RAS_SECONDS = 3.0
_LARGEST_REPORT = 16 << 20
_COUNT_ROW = re.compile(
    r"ha(?:s|ve) (?:launched up to operation (\d+)|not launched any operations)"
    r"(?: -- .* process (\d+) on node (\S+))?"
)


class CollectiveCounts:
    """Asking makes every rank do a little, so it waits until the GPUs have stood still for a while."""

    def __init__(self) -> None:
        self._still_since: float | None = None
        self._asked_at: float | None = None
        self._lagging: set[int] = set()

    def added(
        self,
        samples: list[RankSample],
        ranks: Sequence[Process],
        gpus: Sequence[GpuSample],
        connections: Mapping[str, Connection],
    ) -> list[RankSample]:
        if not gpus or any(gpu.memory_percent for gpu in gpus) or not any(each.uses_nccl for each in samples):
            self._still_since = self._asked_at = None
            return samples
        now = time.monotonic()
        self._still_since = self._still_since or now
        if now - self._still_since < _STILL_SECONDS:
            return samples
        if self._asked_at is None:
            self._asked_at = time.time() - 1  # the times of files are coarse
            self._lagging = lagging_pids(ranks, connections)
            for rank in ranks:
                request_flight_record(rank)
        return [
            msgspec.structs.replace(
                sample,
                lags=rank.pid in self._lagging,
                collectives=flight_record(rank, sample.rank or 0, self._asked_at),
            )
            for sample, rank in zip(samples, ranks, strict=True)
        ]


def lagging_pids(ranks: Sequence[Process], connections: Mapping[str, Connection]) -> set[int]:
    """Asks NCCL's RAS service (2.24 and newer), if one of these ranks is the one that offers it."""
    own = sockets.of(ranks, connections)
    port = ranks[0].environ.get("NCCL_RAS_ADDR", _RAS_PORT).rpartition(":")[2]
    for listener in own:
        if listener.listening and str(listener.port) == port:
            with contextlib.suppress(OSError):
                here = {connection.host for connection in own}
                return {pid for pid, host in laggards(_ask_ras(listener)) if host in here}
    return set()


def _ask_ras(listener: Connection) -> str:
    deadline, report = time.monotonic() + _RAS_SECONDS, bytearray()
    with socket.create_connection((listener.host, listener.port), _RAS_SECONDS) as link:
        link.sendall(b"timeout 2\nstatus\n")
        while time.monotonic() < deadline and len(report) < _LARGEST_REPORT and (data := link.recv(1 << 16)):
            report += data
    return report.decode(errors="replace")


def laggards(report: str) -> set[tuple[int, str]]:
    """The pid and address of each process that is alone in having launched the fewest of an operation."""
    found = set()
    for section in re.split(r"Communicator ranks have different .*operation counts", report)[1:]:
        rows = [(int(count or 0), pid, host) for count, pid, host in _COUNT_ROW.findall(section)]
        if rows and (fewest := min(rows))[1]:
            found.add((int(fewest[1]), fewest[2]))
    return found


class _Entry(msgspec.Struct):
    process_group: tuple[str, str]
    collective_seq_id: int


class _Record(msgspec.Struct):
    entries: list[_Entry] = []


class _PlainData(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("a flight record holds plain data only")


def request_flight_record(rank: Process) -> None:
    """PyTorch opens this pipe only where the job has set the variable. It answers within a second or so."""
    stem = rank.environ.get("TORCH_NCCL_DEBUG_INFO_PIPE_FILE")
    for fd, name in rank.open_files.items():
        if stem and re.search(re.escape(os.path.basename(stem)) + r"\d+\.pipe$", name):
            path = f"/proc/{rank.pid}/fd/{fd}"
            with contextlib.suppress(OSError), open(os.open(path, os.O_WRONLY | os.O_NONBLOCK), "wb") as pipe:
                pipe.write(b"1\n")


def flight_record(rank: Process, number: int, newer_than: float) -> dict[str, int]:
    """The number of the last collective that the rank launched in each process group."""
    environ = rank.environ
    cache = environ.get("XDG_CACHE_HOME") or os.path.join(environ.get("HOME", "/tmp"), ".cache")
    chosen = environ.get("TORCH_FR_DUMP_TEMP_FILE") or environ.get("TORCH_NCCL_DEBUG_INFO_TEMP_FILE")
    for stem in [chosen] if chosen else [f"{cache}/torch/comm_lib_trace_rank_", "/tmp/nccl_trace_rank_"]:
        path = os.path.join(rank.link("cwd"), f"{stem}{number}")
        with contextlib.suppress(OSError), open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            if os.fstat(file.fileno()).st_mtime >= newer_than:
                return last_collectives(file.read(_LARGEST_REPORT) or b"")
    return {}


def last_collectives(dump: bytes) -> dict[str, int]:
    try:
        record = msgspec.convert(_PlainData(io.BytesIO(dump)).load(), _Record)
    except Exception:  # noqa: BLE001  a pickle that is half written can raise anything
        return {}
    return {entry.process_group[0]: entry.collective_seq_id for entry in record.entries}
