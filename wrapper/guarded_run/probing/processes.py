"""One process as /proc shows it. Any read may find the process gone, or be refused."""

import contextlib
import os
import re
import time
from functools import cached_property
from typing import NamedTuple

_TICKS = os.sysconf("SC_CLK_TCK")
# PyTorch and Gloo name the threads of a process group. A forked child does not inherit them.
_GROUP_THREADS = ("pt_nccl", "pt_gloo", "gloo_")


class Thread(NamedTuple):
    tid: int
    name: str
    state: str
    seconds: float

    @property
    def communicates(self) -> bool:
        return self.name.startswith((*_GROUP_THREADS, "NCCL"))


class Process:
    """Each property is read once, so make a new one for each look."""

    def __init__(self, pid: int) -> None:
        self.pid = pid
        self.children: list[Process] = []
        self.name, fields = _split_stat(self.read("stat"))
        self.state = fields[0]
        self.parent, self.faults, self.major_faults = int(fields[1]), int(fields[7]), int(fields[9])
        self.reaped_faults = int(fields[8])
        self.reaped_seconds = (int(fields[13]) + int(fields[14])) / _TICKS
        self.started = int(fields[19])

    def read(self, name: str) -> str:
        try:
            with open(f"/proc/{self.pid}/{name}", "rb", buffering=0) as file:
                return os.fsdecode(file.readall())
        except OSError:
            return ""

    def link(self, name: str) -> str:
        try:
            return os.readlink(f"/proc/{self.pid}/{name}")
        except OSError:
            return ""

    def numbers(self, name: str) -> dict[str, int]:
        """The rows of a file such as `status` or `io` that hold a number."""
        return {key: int(value) for key, value in re.findall(r"(?m)^(\w+):\s+(\d+)$", self.read(name))}

    def descendants(self) -> list["Process"]:
        found = list(self.children)
        for process in found:
            found.extend(process.children)
        return found

    @cached_property
    def argv(self) -> list[str]:
        return self.read("cmdline").split("\0")[:-1]

    @cached_property
    def environ(self) -> dict[str, str]:
        """As it was at `exec`."""
        return dict(entry.split("=", 1) for entry in self.read("environ").split("\0") if "=" in entry)

    @cached_property
    def is_python(self) -> bool:
        return "python" in os.path.basename(self.link("exe"))

    @cached_property
    def threads(self) -> list[Thread]:
        threads = []
        with contextlib.suppress(OSError):
            for tid in os.listdir(f"/proc/{self.pid}/task"):
                name, fields = _split_stat(self.read(f"task/{tid}/stat"))
                threads.append(
                    Thread(int(tid), name, fields[0], (int(fields[11]) + int(fields[12])) / _TICKS)
                )
        return threads

    @cached_property
    def in_process_group(self) -> bool:
        return any(thread.name.startswith(_GROUP_THREADS) for thread in self.threads)

    @cached_property
    def uses_mpi(self) -> bool:
        return "/libmpi" in self.read("maps")

    @property
    def uses_nccl(self) -> bool:
        named = any(thread.name.startswith(("pt_nccl", "NCCL")) for thread in self.threads)
        return named or "/dev/shm/nccl-" in self.read("maps")

    @cached_property
    def open_files(self) -> dict[int, str]:
        try:
            return {int(fd): self.link(f"fd/{fd}") for fd in os.listdir(f"/proc/{self.pid}/fd")}
        except OSError:
            return {}

    @cached_property
    def status(self) -> dict[str, int]:
        return self.numbers("status")

    @property
    def wakes(self) -> int:
        """How often the main thread has left a core."""
        return self.status.get("voluntary_ctxt_switches", 0) + self.status.get(
            "nonvoluntary_ctxt_switches", 0
        )

    @property
    def seconds(self) -> float:
        """The CPU time of all threads and reaped children. `stat` has it only in ticks of 10 ms."""
        try:
            return time.clock_gettime(~self.pid << 3 | 2) + self.reaped_seconds  # see clock_getcpuclockid(3)
        except OSError:
            return 0.0

    @property
    def main_seconds(self) -> float:
        nanoseconds = int(self.read("schedstat").partition(" ")[0] or 0)
        return nanoseconds / 1e9 or sum(thread.seconds for thread in self.threads if thread.tid == self.pid)


def _split_stat(text: str) -> tuple[str, list[str]]:
    head, _, rest = text.rpartition(")")
    return head.partition("(")[2], rest.split() or ["X", *"0" * 20]


def forest(pids: list[int]) -> list[Process]:
    """Those whose parent is not among them, each with its children, oldest first."""
    processes = {pid: Process(pid) for pid in pids}
    roots: list[Process] = []
    for process in sorted(processes.values(), key=lambda process: (process.started, process.pid)):
        if process.state != "X":
            (processes[process.parent].children if process.parent in processes else roots).append(process)
    return roots
