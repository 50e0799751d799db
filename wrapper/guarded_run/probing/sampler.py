"""One look at the job's processes on this node."""

import os
import resource
import socket
import time
from collections.abc import Collection, Mapping, Sequence

from msgspec.structs import replace

from guarded_run.judging.samples import NodeSample, RankSample, Wait
from guarded_run.probing import gpus, sockets, sources, threads, waits
from guarded_run.probing.collectives import CollectiveCounts
from guarded_run.probing.counters import helper_counters, rank_counters
from guarded_run.probing.identities import step_nodes
from guarded_run.probing.processes import Process
from guarded_run.probing.ranks import RankProcess, is_launcher, job_forest, ranks_in
from guarded_run.probing.sockets import Connection
from guarded_run.probing.stack_reader import StackReader, python_tids

_GPU_DEVICES = ("/dev/nvidia", "/dev/kfd", "/dev/accel", "/dev/vfio/", "/dev/neuron", "/dev/dri/render")
_GPU_HISTORY = 60.0


class Sampler:
    def __init__(self, tag: str, root_pid: int | None) -> None:
        self._tag, self._root_pid = tag, root_pid
        self._stacks = StackReader()
        self._collectives = CollectiveCounts()
        self._numbers: dict[int, int | None] = {}
        self._sampled_at = 0.0
        sources.forget()

    def sample(self) -> NodeSample:
        spent, now = _cpu_seconds(), time.time()
        since = self._sampled_at if now - self._sampled_at < _GPU_HISTORY else now
        self._sampled_at = now
        roots = job_forest(self._tag, self._root_pid)
        everyone = {each.pid: each for root in roots for each in (root, *root.descendants())}
        ranks = self._find_ranks(roots)
        connections, helpers = sockets.connections(), _helpers(ranks)
        readings = gpus.sample(everyone, since, has_device=_has_open(everyone.values(), "/dev/nvidia"))
        on_gpus = {pid for gpu in readings for pid in gpu.pids}
        samples = [self._rank(rank, helpers[rank.pid], connections, everyone, on_gpus) for rank in ranks]
        if len(samples) == 1 and samples[0].rank is None and not samples[0].unseen:
            samples = [replace(samples[0], rank=0)]
        samples = self._collectives.added(
            samples, [rank.process for rank in ranks], readings, connections or {}
        )
        taken = {*helpers, *(each.pid for own in helpers.values() for each in own)}
        others = [process for pid, process in everyone.items() if pid not in taken]
        return NodeSample(
            host=os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
            ranks=tuple(samples),
            others=helper_counters(others, connections or {}),
            launcher_stopped=any(each.state in "Tt" for each in others if each.children or is_launcher(each)),
            gpus=readings,
            rdma_bytes=gpus.rdma_bytes() if _has_open(everyone.values(), "/dev/infiniband") else 0,
            cpu_seconds=round(_cpu_seconds() - spent, 4),
        )

    def _find_ranks(self, roots: list[Process]) -> list[RankProcess]:
        """Only its stack shows that a process is the parent of the ranks, and not a rank with workers."""
        ranks = ranks_in(roots, self._root_pid)
        self._stacks.refresh([rank.process for rank in ranks])
        spawners = {
            rank.pid
            for rank in ranks
            if not (rank.process.in_process_group or (rank.world_size or 1) > 1)
            and threads.waits_for_workers(self._stacks.main(rank.pid))
        }
        if spawners:
            ranks = ranks_in(roots, self._root_pid, spawners)
            self._stacks.refresh([rank.process for rank in ranks])
        return ranks

    def _rank(
        self,
        rank: RankProcess,
        helpers: Sequence[Process],
        connections: Mapping[str, Connection] | None,
        job_pids: Collection[int],
        on_gpus: Collection[int],
    ) -> RankSample:
        process, found, main = rank.process, self._stacks.threads(rank.pid), self._stacks.main(rank.pid)
        unseen = self._stacks.why_not(process)
        doing = (
            threads.activity_without_stack(process) if unseen else threads.activity(process, found, job_pids)
        )
        if doing.delegated:
            self._stacks.expire(rank.pid)
        remote = any(each.may_reach_other_ranks for each in sockets.of([process], connections or {}))
        if any("/ray/" in frame.filename and frame.in_library for frame in main):
            unseen = "its work is done by Ray"
        elif rank.world_size is None and process.in_process_group and remote:
            unseen = "it works with processes on other hosts"
        elif connections is None and doing.wait in ("socket", "collective", "backward"):
            unseen = "this kernel does not report network traffic"
        uses_gpu = rank.pid in on_gpus or _has_open([process], *_GPU_DEVICES)
        return RankSample(
            pid=rank.pid,
            rank=self._number(rank, remote),
            host=process.environ.get("SLURMD_NODENAME"),
            world_size=rank.world_size or (threads.argument(main, "world_size") if rank.spawned else None),
            local_size=rank.local_size,
            step_nodes=step_nodes(process.environ),
            launched=rank.launched or (rank.spawned and threads.is_torch_worker(main)),
            wait=_passed_on(doing.wait, process, helpers, connections or {}),
            unseen=unseen,
            frames=doing.frames,
            line=doing.line,
            digest=doing.digest,
            threads_digest=threads.digest(process, [each.frames for each in found[1:]]) if found[1:] else "",
            loop=doing.loop,
            failed=doing.wait == "exiting" and threads.has_failed(main),
            ended_cleanly=_has_open([process], "/memfd:guarded-run-clean-end"),
            in_startup=waits.is_meeting(main),
            uses_gpu=uses_gpu,
            uses_nccl=uses_gpu and process.uses_nccl,
            counters=rank_counters(process, helpers, connections or {}, python_tids(found)),
        )

    def _number(self, rank: RankProcess, remote: bool) -> int | None:
        """A spawned worker was given its number as an argument. Birth order shifts when one ends."""
        if not rank.spawned:
            return rank.rank
        main = self._stacks.main(rank.pid)
        given = threads.argument(main, "i" if threads.is_torch_worker(main) else "rank")
        if given is not None:
            self._numbers[rank.pid] = given
        return None if remote else self._numbers.setdefault(rank.pid, rank.rank)


def _passed_on(
    wait: Wait, rank: Process, helpers: Sequence[Process], connections: Mapping[str, Connection]
) -> Wait:
    """A rank that waits for its loader waits for whatever the loader does."""
    if wait not in ("lock", "pipe"):
        return wait
    if any(thread.state == "D" for each in (rank, *helpers) for thread in each.threads):
        return "file"
    # A forked helper shares the rank's connections, and others talk to the rank itself.
    own = {(each.address, each.port) for each in sockets.of([rank], connections)}
    asking = (each for each in sockets.of(helpers, connections) if each.awaits_answer)
    outside = any(not own & {(each.address, each.port), (each.peer, each.peer_port)} for each in asking)
    return "socket" if outside else wait


def _helpers(ranks: Sequence[RankProcess]) -> dict[int, list[Process]]:
    pids = {rank.pid for rank in ranks}
    helpers = {}
    for rank in ranks:
        found = helpers[rank.pid] = [child for child in rank.process.children if child.pid not in pids]
        for process in found:
            found.extend(child for child in process.children if child.pid not in pids)
    return helpers


def _has_open(processes: Collection[Process], *prefixes: str) -> bool:
    return any(name.startswith(prefixes) for process in processes for name in process.open_files.values())


def _cpu_seconds() -> float:
    own, children = resource.getrusage(resource.RUSAGE_SELF), resource.getrusage(resource.RUSAGE_CHILDREN)
    return own.ru_utime + own.ru_stime + children.ru_utime + children.ru_stime
