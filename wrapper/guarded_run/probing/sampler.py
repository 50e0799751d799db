"""One look at the job's processes on this node."""

import os
import resource
import socket
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from msgspec.structs import replace

from guarded_run.judging.samples import NodeSample, RankSample
from guarded_run.probing import gpus, pyspy, sockets, sources, threads, waits
from guarded_run.probing.counters import helper_counters, rank_counters
from guarded_run.probing.processes import Process
from guarded_run.probing.pyspy import PythonThread
from guarded_run.probing.ranks import RankProcess, is_launcher, job_forest, ranks_in

_STACK_SECONDS = 5.0  # for all ranks together; those left over come first next time
_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/accel", "/dev/neuron", "/dev/dri/render")
_TIME_UP = "there was no time to read its stack"


class _Stacks(NamedTuple):
    threads: list[PythonThread] | str
    moved: object = None  # as long as this stays the same, so do the stacks


class Sampler:
    def __init__(self, tag: str, root_pid: int | None) -> None:
        self._tag, self._root_pid = tag, root_pid
        self._stacks: dict[int, _Stacks] = {}
        self._spawners: set[int] = set()
        self._numbers: dict[int, int | None] = {}
        self._has_read_a_stack = False
        sources.forget()

    def sample(self) -> NodeSample:
        spent = _cpu_seconds()
        roots = job_forest(self._tag, self._root_pid)
        everyone = [each for root in roots for each in (root, *root.descendants())]
        ranks = self._ranks_with_stacks(roots)
        connections = sockets.connections()
        helpers = _helpers(ranks)
        pids = {process.pid for process in everyone}
        samples = [self._rank(rank, helpers[rank.pid], connections, pids) for rank in ranks]
        taken = {rank.pid for rank in ranks} | {each.pid for own in helpers.values() for each in own}
        others = [process for process in everyone if process.pid not in taken]
        if len(samples) == 1 and samples[0].rank is None and not samples[0].unseen:
            samples = [replace(samples[0], rank=0)]
        devices = {name for process in everyone for name in process.open_files.values()}
        return NodeSample(
            host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            ranks=tuple(samples),
            others=helper_counters(others, connections or {}),
            launcher_stopped=any(
                each.state in "Tt" and (is_launcher(each) or each.children) for each in others
            ),
            gpus=gpus.sample(pids) if any(name.startswith("/dev/nvidia") for name in devices) else (),
            rdma_bytes=gpus.rdma_bytes()
            if any(name.startswith("/dev/infiniband") for name in devices)
            else 0,
            cpu_seconds=round(_cpu_seconds() - spent, 4),
        )

    def _ranks_with_stacks(self, roots: list[Process]) -> list[RankProcess]:
        deadline = time.monotonic() + _STACK_SECONDS
        ranks = ranks_in(roots, self._root_pid, self._spawners)
        self._read_stacks(ranks, deadline)
        spawners = {
            rank.pid
            for rank in ranks
            if not rank.process.in_process_group and threads.waits_for_workers(self._main(rank.pid))
        }
        if spawners - self._spawners:
            self._spawners |= spawners
            ranks = ranks_in(roots, self._root_pid, self._spawners)
            self._read_stacks(ranks, deadline)
        self._stacks = {rank.pid: self._stacks[rank.pid] for rank in ranks}
        return ranks

    def _read_stacks(self, ranks: list[RankProcess], deadline: float) -> None:
        def read(process: Process) -> None:
            left = deadline - time.monotonic()
            moved = _movement(process, self._threads(process.pid))
            if not process.is_python:
                self._stacks[process.pid] = _Stacks("it is not a Python process")
            elif left <= 0:
                self._stacks[process.pid] = _Stacks(_TIME_UP)
            elif moved is None or moved != self._stacks[process.pid].moved:
                found = pyspy.dump(process.pid, max(left, 1))
                self._has_read_a_stack |= not isinstance(found, str)
                moved = None if isinstance(found, str) else _movement(process, found)
                self._stacks[process.pid] = _Stacks(found, moved)

        processes = sorted((rank.process for rank in ranks), key=lambda each: bool(self._threads(each.pid)))
        with ThreadPoolExecutor(min(8, 1 + len(os.sched_getaffinity(0)))) as pool:
            list(pool.map(read, processes))

    def _threads(self, pid: int) -> list[PythonThread]:
        found = self._stacks.get(pid, _Stacks([])).threads
        return [] if isinstance(found, str) else found

    def _main(self, pid: int) -> tuple[pyspy.Frame, ...]:
        return found[0].frames if (found := self._threads(pid)) else ()

    def _rank(
        self,
        rank: RankProcess,
        helpers: list[Process],
        connections: Mapping[str, sockets.Connection] | None,
        job_pids: set[int],
    ) -> RankSample:
        process, found, main = rank.process, self._threads(rank.pid), self._main(rank.pid)
        unseen = self._why_no_stack(process)
        if unseen:
            doing = threads.Activity(
                waits.held(process, ()) or ("running" if process.state == "R" else "unknown")
            )
        else:
            doing = threads.activity(process, found, job_pids)
        if doing.delegated:
            self._stacks[rank.pid] = _Stacks(found)
        if doing.wait in ("lock", "pipe") and any(
            thread.state == "D" for each in (process, *helpers) for thread in each.threads
        ):
            doing = doing._replace(wait="file")  # the loader waits for its storage
        names = process.open_files.values()
        remote = (
            any(connections[name].may_reach_other_ranks for name in names if name in connections)
            if connections
            else False
        )
        if any("/ray/" in frame.filename and frame.in_library for frame in main):
            unseen = "its work is done by Ray"
        elif rank.world_size is None and process.in_process_group and remote:
            unseen = "it works with processes on other hosts"
        elif connections is None and doing.wait in ("socket", "collective", "backward"):
            unseen = "this kernel does not report network traffic"
        uses_gpu = any(name.startswith(_GPU_DEVICES) for name in names)
        return RankSample(
            pid=rank.pid,
            rank=self._number(rank, remote),
            host=process.environ.get("SLURMD_NODENAME"),
            world_size=rank.world_size or (threads.argument(main, "world_size") if rank.spawned else None),
            local_size=rank.local_size,
            launched=rank.launched or (rank.spawned and threads.is_torch_worker(main)),
            wait=doing.wait,
            unseen=unseen,
            frames=doing.frames,
            line=doing.line,
            digest=doing.digest,
            threads_digest=threads.digest(process, [each.frames for each in found[1:]]) if found[1:] else "",
            loop=doing.loop,
            failed=doing.wait == "exiting" and threads.has_failed(main),
            in_startup=waits.is_meeting(main),
            uses_gpu=uses_gpu,
            uses_nccl=uses_gpu and _uses_nccl(process),
            counters=rank_counters(process, helpers, connections or {}, _python_tids(found)),
        )

    def _why_no_stack(self, process: Process) -> str:
        found = self._stacks[process.pid].threads
        # An interpreter that has shut down leaves none to find, and MPI_Finalize runs after that.
        if found == pyspy.NO_INTERPRETER and (self._has_read_a_stack or "/libmpi" in process.read("maps")):
            return ""
        return found if isinstance(found, str) else ""

    def _number(self, rank: RankProcess, remote: bool) -> int | None:
        """A spawned worker was given its number as an argument. Birth order shifts when one ends."""
        if not rank.spawned:
            return rank.rank
        main = self._main(rank.pid)
        given = (
            threads.argument(main, "i") if threads.is_torch_worker(main) else threads.argument(main, "rank")
        )
        if given is not None:
            self._numbers[rank.pid] = given
        return None if remote else self._numbers.setdefault(rank.pid, rank.rank)


def _helpers(ranks: list[RankProcess]) -> dict[int, list[Process]]:
    pids = {rank.pid for rank in ranks}
    helpers = {}
    for rank in ranks:
        found = helpers[rank.pid] = [child for child in rank.process.children if child.pid not in pids]
        for process in found:
            found.extend(child for child in process.children if child.pid not in pids)
    return helpers


def _python_tids(found: list[PythonThread]) -> set[int]:
    return {thread.os_thread_id for thread in found if thread.os_thread_id}


def _movement(process: Process, found: list[PythonThread]) -> object:
    """None if the stacks must be read again whatever has happened."""
    if not found or process.state == "R" or not process.wakes:
        return None
    tids = _python_tids(found)
    return (
        process.started,
        process.wakes,
        [thread.seconds for thread in process.threads if thread.tid in tids],
    )


def _uses_nccl(process: Process) -> bool:
    named = any(thread.name.startswith(("pt_nccl", "NCCL")) for thread in process.threads)
    return named or "/dev/shm/nccl-" in process.read("maps")


def _cpu_seconds() -> float:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
