"""Which processes on this node belong to an attempt."""

import contextlib
import glob
import os
import signal

import psutil

TAG_VARIABLE = "GUARDED_RUN_TAG"
_NODE_VARIABLE = "SLURMD_NODENAME"


def job_processes(tag: str, root_pid: int | None, *, search: bool = False) -> list[psutil.Process]:
    """The living processes below the keeper `root_pid`.

    Without one, or with `search`, also those that carry the tag: ranks that a scheduler's daemon started.
    """
    found: dict[int, psutil.Process] = {}
    if root_pid is not None:
        with contextlib.suppress(psutil.Error):
            found = {process.pid: process for process in psutil.Process(root_pid).children(recursive=True)}
    if root_pid is None or search:
        for pid in psutil.pids():
            if pid not in found and pid not in (root_pid, os.getpid()):
                with contextlib.suppress(psutil.Error, OSError):
                    if _carries(process := psutil.Process(pid), tag):
                        found[pid] = process
    return [process for process in found.values() if is_alive(process)]


def kill_below(root_pid: int) -> set[int]:
    """Within a millisecond or so, where a search of all processes can take a second on a busy node.

    It may miss some, so `job_processes` must still be asked.
    """
    found: set[int] = set()
    parents = [root_pid]
    while parents:
        for listing in glob.iglob(f"/proc/{parents.pop()}/task/*/children"):
            with contextlib.suppress(OSError), open(listing, "rb") as children:
                parents += (new := set(map(int, children.read().split())) - found)
                found |= new
    for pid in found:
        with contextlib.suppress(OSError):
            os.kill(pid, signal.SIGKILL)
    return found


def _carries(process: psutil.Process, tag: str) -> bool:
    environ = process.environ()
    if environ.get(TAG_VARIABLE) != tag:
        return False
    # Several Slurm nodes can share one machine; each looks after its own ranks.
    is_named_alike = environ.get(_NODE_VARIABLE) == os.environ.get(_NODE_VARIABLE)
    return is_named_alike or os.readlink(f"/proc/{process.pid}/ns/uts") == os.readlink("/proc/self/ns/uts")


def is_alive(process: psutil.Process) -> bool:
    try:
        # A process whose main thread has ended shows as a zombie while its other threads hold on.
        return process.is_running() and (
            process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        )
    except psutil.Error:
        return False


def send(processes: list[psutil.Process], *signals: int) -> None:
    """psutil checks that a pid has not been recycled."""
    for number in signals:
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)


def catches(process: psutil.Process, number: int) -> bool:
    with contextlib.suppress(OSError), open(f"/proc/{process.pid}/status", "rb") as status:
        for line in status:
            if line.startswith(b"SigCgt:"):
                return bool(int(line.split()[1], 16) >> (number - 1) & 1)
    return False
