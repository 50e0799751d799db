"""Adds up what a rank and its helper processes have done so far."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from guarded_run.judging.samples import Counters
from guarded_run.probing import sockets
from guarded_run.probing.processes import Process
from guarded_run.probing.sockets import Connection

_LOG = re.compile(
    r"\.(log|out|err|txt|jsonl?|csv|wandb)(\.\d+)?$|tfevents|[/_.-](logs?|heartbeat|stdout|stderr)([_.-][^/]*)?$"
)
_NO_FILES = ("/dev/pts/", "/dev/nvidia", "/proc/", "/sys/")


def helper_counters(helpers: Sequence[Process], connections: Mapping[str, Connection]) -> Counters:
    return _shared(helpers, helpers, connections)


def rank_counters(
    rank: Process,
    helpers: Sequence[Process],
    connections: Mapping[str, Connection],
    python_tids: Collection[int],
) -> Counters:
    main_io = rank.numbers(f"task/{rank.pid}/io")
    threads = [thread for thread in rank.threads if thread.tid != rank.pid and not thread.communicates]
    return replace(
        _shared([rank, *helpers], helpers, connections),
        main_io_bytes=main_io.get("rchar", 0) + main_io.get("wchar", 0),
        main_written=main_io.get("wchar", 0),
        faults=rank.faults,
        reaped_faults=rank.reaped_faults,
        main_wakes=rank.wakes,
        main_seconds=round(rank.main_seconds, 4),
        python_thread_seconds=round(sum(each.seconds for each in threads if each.tid in python_tids), 2),
        native_thread_seconds=round(sum(each.seconds for each in threads if each.tid not in python_tids), 2),
        threads_running=any(thread.state == "R" for thread in threads),
    )


def _shared(
    processes: Sequence[Process], helpers: Sequence[Process], connections: Mapping[str, Connection]
) -> Counters:
    io = {process: _io_bytes(process) for process in processes}
    own = sockets.of(processes, connections)
    # A rank's reaped children are helpers that came and went between two looks.
    reaped = sum(process.reaped_seconds for process in processes if process not in helpers)
    return Counters(
        io_bytes=sum(io.values()),
        helper_io_bytes=sum(io[helper] for helper in helpers),
        file_bytes=sum(_file_bytes(process) for process in processes),
        network_bytes=sum(connection.sent + connection.received for connection in own),
        downloaded=sum(connection.received for connection in own if connection.is_download),
        major_faults=sum(process.major_faults for process in processes),
        helper_seconds=round(reaped + sum(helper.seconds for helper in helpers), 4),
        helpers_running=any(thread.state == "R" for helper in helpers for thread in helper.threads),
    )


def _io_bytes(process: Process) -> int:
    io = process.numbers("io")
    return sum(io.get(key, 0) for key in ("rchar", "wchar", "read_bytes"))


def _file_bytes(process: Process) -> int:
    """By each file's position: asking for its size could hang us on a dead file server."""
    total = 0
    for fd, name in process.open_files.items():
        if fd > 2 and name.startswith("/") and not name.startswith(_NO_FILES) and not _LOG.search(name):
            info = process.numbers(f"fdinfo/{fd}")
            flags = int(str(info.get("flags", 0)), 8)
            if flags & (os.O_WRONLY | os.O_RDWR) and not flags & os.O_APPEND:
                total += info.get("pos", 0)
    return total
