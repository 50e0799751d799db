"""Whether the job did any work between two samples.

Each floor lies above what telemetry threads and polling loops cause. CPU and GPU time are no
evidence by themselves, since collectives spin while they wait.
"""

from collections.abc import Iterator
from typing import NamedTuple

from guarded_run.judging.samples import Counters, NodeSample, RankSample, Sample

# All per second.
_IO_BYTES = 32_000
_BACKGROUND_IO_BYTES = 256_000  # a monitor reads much from /proc
_NETWORK_BYTES = 32_000
_FABRIC_BYTES = 1_000_000
_MAIN_THREAD_WRITES = 4_000
_FAULTS = 500
_MAJOR_FAULTS = 5
_BUSY = 0.1  # of a core
_MAIN_THREAD_BUSY = 0.03

GPU_MEMORY_PERCENT = 2
_CLOCK_TICKS = 0.03  # the error of a thread's CPU time
_DIGESTS_KEPT = 64

Key = tuple[str, int]


class Activity(NamedTuple):
    work: str = ""  # the first evidence, in words
    opaque: frozenset[Key] = frozenset()  # ranks that do something, without showing what


def name_of(rank: RankSample) -> str:
    return f"process {rank.pid}" if rank.rank is None else f"rank {rank.rank}"


class WorkMeter:
    """Compares each sample of one pause with those before it."""

    def __init__(self) -> None:
        self._last_at = 0.0
        self._nodes: dict[str, NodeSample] = {}
        self._ranks: dict[Key, RankSample] = {}
        self._digests: dict[Key, dict[str, None]] = {}

    def measure(self, now: float, sample: Sample) -> Activity:
        seconds = max(now - self._last_at, 0.1)
        found: list[str] = []
        opaque = set()
        for node in sample.nodes:
            found.extend(_node_work(self._nodes.get(node.host), node, seconds))
        ranks = {(host, rank.pid): rank for host, rank in sample.ranks()}
        for key, rank in ranks.items():
            new_stack, new_threads = self._is_new(key, rank.digest), self._is_new(key, rank.threads_digest)
            if before := self._ranks.get(key):
                change = _Change(before.counters, rank.counters, seconds)
                doing = _rank_work(rank, change, new_stack and bool(before.digest), new_threads)
                found.extend(f"{name_of(rank)} {what}" for what in doing)
                if _is_opaque(before, rank, change):
                    opaque.add(key)
            elif rank.wait == "running" and rank.loop != "waiting":
                opaque.add(key)
        self._digests = {key: self._digests[key] for key in ranks}
        self._last_at, self._ranks = now, ranks
        self._nodes = {node.host: node for node in sample.nodes}
        return Activity(found[0] if found else "", frozenset(opaque))

    def _is_new(self, key: Key, digest: str) -> bool:
        """A spinning loop also changes its stack, but soon repeats itself."""
        known = self._digests.setdefault(key, {})
        new = bool(digest) and digest not in known
        known[digest] = None
        if len(known) > _DIGESTS_KEPT:
            del known[next(iter(known))]
        return new


class _Change(NamedTuple):
    before: Counters
    after: Counters
    seconds: float

    def rate(self, counter: str) -> float:
        """Totals fall when a connection closes or a helper leaves."""
        return float(max(getattr(self.after, counter) - getattr(self.before, counter), 0)) / self.seconds

    def busy(self, counter: str) -> bool:
        return self.rate(counter) >= _BUSY + _CLOCK_TICKS / self.seconds

    @property
    def woke(self) -> bool:
        """The main thread ran, and not just for the signal that another thread's child has ended."""
        return bool(
            self.rate("main_wakes") and (self.rate("main_io_bytes") or not self.rate("reaped_faults"))
        )

    def throughout(self, flag: str) -> bool:
        return bool(getattr(self.before, flag) and getattr(self.after, flag))


def _node_work(before: NodeSample | None, node: NodeSample, seconds: float) -> Iterator[str]:
    for gpu in node.gpus:
        if (gpu.memory_percent or 0) >= GPU_MEMORY_PERCENT:
            yield f"GPU {gpu.index} on {node.host} is moving data"
    if before is None:
        return
    sent = {gpu.index: gpu.nvlink_bytes for gpu in before.gpus}
    for gpu in node.gpus:
        earlier = sent.get(gpu.index)
        if earlier is not None and (gpu.nvlink_bytes or 0) - earlier >= _FABRIC_BYTES * seconds:
            yield f"there is NVLink traffic on {node.host}"
    if before.rdma_bytes and node.rdma_bytes - before.rdma_bytes >= _FABRIC_BYTES * seconds:
        yield f"there is RDMA traffic on {node.host}"
    # Launchers poll, so a glance often finds one running, and they relay all that the ranks log.
    change = _Change(before.others, node.others, seconds)
    if change.rate("helper_seconds") >= 2 * _BUSY or change.rate("io_bytes") >= _FABRIC_BYTES:
        yield f"a process other than the ranks is busy on {node.host}"
    elif not node.ranks:
        yield from (f"a process on {node.host} {what}" for what in _traffic(change, polling=False))


def _traffic(change: _Change, *, polling: bool) -> Iterator[str]:
    main, helpers = change.rate("main_io_bytes"), change.rate("helper_io_bytes")
    in_background = change.rate("io_bytes") - main - helpers
    if helpers + (0 if polling else main) >= _IO_BYTES or in_background >= _BACKGROUND_IO_BYTES:
        yield "is reading or writing"
    if change.rate("network_bytes") >= _NETWORK_BYTES:
        yield "is using the network"
    if change.rate("downloaded"):
        yield "is downloading"
    if change.rate("file_bytes"):
        yield "is writing a file"
    if change.rate("main_written") >= _MAIN_THREAD_WRITES and not polling:
        yield "is writing"


def _rank_work(rank: RankSample, change: _Change, new_stack: bool, new_threads: bool) -> Iterator[str]:
    yield from _traffic(change, polling=rank.loop == "waiting")
    if change.rate("helper_seconds") >= _BUSY or change.throughout("helpers_running"):
        yield "has a busy helper process"
    if change.rate("faults") >= _FAULTS or change.rate("major_faults") >= _MAJOR_FAULTS:
        yield "is touching new memory"
    if rank.wait == "socket" and change.woke and change.rate("network_bytes"):
        yield "is receiving data"
    if rank.wait == "child" and change.rate("helper_io_bytes"):
        yield "waits for a child process that is reading or writing"
    if rank.wait == "file" and change.woke and rank.loop != "waiting":
        yield "is waiting for storage that answers"
    if new_stack or (rank.loop == "advancing" and change.woke):
        yield "is running Python code"
    if new_threads and change.busy("python_thread_seconds"):
        yield "is running Python code in a thread"


def _is_opaque(before: RankSample, rank: RankSample, change: _Change) -> bool:
    if rank.wait in ("stopped", "debugger"):
        return False
    if change.busy("python_thread_seconds"):
        return True
    if rank.wait == "collective":  # the library's own threads may spin
        return False
    if change.busy("native_thread_seconds") or change.throughout("threads_running"):
        return True
    if rank.wait == "exiting" or rank.loop == "waiting":
        return False
    if rank.wait == "event-loop":  # coroutines are on no stack
        return change.woke
    return rank.wait == before.wait == "running" or change.rate("main_seconds") >= _MAIN_THREAD_BUSY
