"""Tells the ranks of a job from its launchers, wrappers and helpers."""

import os
from collections.abc import Collection
from typing import NamedTuple

from guarded_run.probing.identities import Identity, identity
from guarded_run.probing.processes import Process, forest
from guarded_run.process.tree import job_processes

_LAUNCHERS = {
    *("torchrun", "torch.distributed.run", "torch.distributed.launch", "accelerate", "accelerate-launch"),
    *("accelerate.commands.launch", "deepspeed", "ds", "deepspeed.launcher.launch", "horovodrun"),
    *(
        "srun",
        "mpirun",
        "mpiexec",
        "orterun",
        "orted",
        "prterun",
        "prted",
        "mpiexec.hydra",
        "hydra_pmi_proxy",
    ),
}
_SHELLS = {"sh", "bash", "dash", "zsh", "ksh", "csh", "tcsh"}
_BOOKKEEPERS = ("multiprocessing.resource_tracker", "multiprocessing.semaphore_tracker")


class RankProcess(NamedTuple):
    process: Process
    rank: int | None = None
    world_size: int | None = None
    local_size: int | None = None
    launched: bool = False  # by a launcher, or it has joined a process group
    spawned: bool = False  # by another process of the job that gave it no number: `rank` is its birth order

    @property
    def pid(self) -> int:
        return self.process.pid


def find_ranks(tag: str, root_pid: int | None) -> list[RankProcess]:
    return ranks_in(job_forest(tag, root_pid), root_pid)


def job_forest(tag: str, root_pid: int | None) -> list[Process]:
    roots = forest([process.pid for process in job_processes(tag, root_pid)])
    if root_pid is not None and any(
        each.name == "srun" for root in roots for each in (root, *root.descendants())
    ):
        roots = forest([process.pid for process in job_processes(tag, root_pid, search=True)])
    return roots


def ranks_in(roots: list[Process], root_pid: int | None, spawners: Collection[int] = ()) -> list[RankProcess]:
    """`spawners` are processes seen to do nothing but wait for their `multiprocessing` children."""
    inherited = identity(os.environ)
    found = [
        rank
        for root in roots
        for rank in _Search(inherited if root.parent == root_pid else None, spawners).below(root)
    ]
    return [rank for rank in found if rank.launched] or [rank for rank in found if rank.process.is_python]


def is_launcher(process: Process) -> bool:
    """By the program, or by the script or module that Python runs."""
    words = [word for word in process.argv[1:] if not word.startswith("-")][:1] if process.is_python else []
    return any(os.path.basename(word) in _LAUNCHERS for word in (process.name, *words))


class _Search(NamedTuple):
    inherited: Identity | None  # the guard's own: it may itself be one task of several
    spawners: Collection[int]

    def below(self, process: Process) -> list[RankProcess]:
        if any(name in word for word in process.argv for name in _BOOKKEEPERS):
            return []
        if is_launcher(process):
            return self._children(process)
        if process.is_python or process.in_process_group:
            return self._program(process)
        inner = self._children(process)
        if any(rank.process.is_python for rank in inner) or (inner and process.name in _SHELLS):
            return inner  # a wrapper
        return [self._named(process)] if identity(process.environ) not in (None, self.inherited) else inner

    def _children(self, process: Process) -> list[RankProcess]:
        """Of the programs that share a number, as in `python train.py | tee log`, the likeliest."""
        found = [rank for child in process.children for rank in self.below(child)]
        best: dict[object, RankProcess] = {}
        for rank in sorted(
            found, key=lambda rank: (not rank.process.in_process_group, not rank.process.is_python)
        ):
            best.setdefault(rank.rank if rank.launched and rank.rank is not None else rank.process, rank)
        return list(best.values())

    def _named(self, process: Process) -> RankProcess:
        own = identity(process.environ)
        if own is None:
            return RankProcess(process, launched=process.in_process_group)
        if own == self.inherited:  # the others on this node have guards of their own
            launched = process.in_process_group or (own.world_size or 1) > 1
            return RankProcess(process, own.rank, own.world_size, None, launched)
        return RankProcess(process, own.rank, own.world_size, own.local_size, launched=True)

    def _program(self, process: Process) -> list[RankProcess]:
        """A program is a rank, or starts the ranks, or is both, as under Lightning."""
        me, own = self._named(process), identity(process.environ)
        inner = self._children(process)
        if process.in_process_group:
            inner = [rank for rank in inner if rank.process.in_process_group]
        numbered = [rank for rank in inner if rank.launched and identity(rank.process.environ) != own]
        # A rank that sets RANK for itself hands it on to its helpers.
        if any(rank.rank != (me.rank or 0) or rank.process.in_process_group for rank in numbered):
            if process.in_process_group or not any("RANK" in rank.process.environ for rank in numbered):
                first = numbered[0]
                if own is None and all(rank.rank != 0 for rank in numbered):
                    me = RankProcess(process, 0 if first.rank else None, first.world_size, launched=True)
                    return [me, *numbered]
            return [me, *numbered] if process.in_process_group else numbered
        if process.pid in self.spawners or any(rank.process.in_process_group for rank in inner):
            workers = [child for child in process.children if child.is_python and self.below(child)]
            members = [rank.process for rank in inner if rank.process.in_process_group]
            if process.pid in self.spawners and all(member in workers for member in members):
                members = workers
            if process.in_process_group:
                members = [process, *members]
            launched = any(member.in_process_group for member in members)
            spawned = [
                RankProcess(member, order, launched=launched, spawned=True)
                for order, member in enumerate(members)
            ]
            return spawned or [me]
        return [me]
