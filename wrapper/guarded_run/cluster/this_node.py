"""What can be done to an attempt's processes on one node. Everything here blocks."""

from functools import cached_property
from pathlib import Path

import psutil
from msgspec.structs import replace

from guarded_run.judging.samples import NodeSample
from guarded_run.probing import gpus, health
from guarded_run.probing.ranks import find_ranks
from guarded_run.probing.sampler import Sampler
from guarded_run.process import stopping, tree
from guarded_run.process.grace import FAILED, Grace

_LAUNCHER_GRACE = 0.1  # once the ranks of a failed job are gone, its launcher has only teardown left
_LEFTOVER_GRACE = Grace(idle=1, computing=600, saving=600)
_GPU_RELEASE = 60.0


class ThisNode:
    """`root_pid` is the keeper's, where the attempt was launched from this node.

    Without `search`, only processes below it count: guards on one node share the tag.
    """

    def __init__(self, tag: str, root_pid: int | None = None, *, search: bool = True) -> None:
        self._search = search
        self._tag = tag
        self._root_pid = root_pid
        self._stopped: set[int] = set()

    @cached_property
    def _sampler(self) -> Sampler:
        return Sampler(self._tag, self._root_pid)

    def sample(self) -> NodeSample:
        return self._sampler.sample()

    def _processes(self) -> list[psutil.Process]:
        return tree.job_processes(self._tag, self._root_pid, search=self._search)

    def _ranks(self) -> list[psutil.Process]:
        pids = {rank.pid for rank in find_ranks(self._tag, self._root_pid)}
        return [process for process in self._processes() if process.pid in pids]

    def has_ranks(self) -> bool:
        return bool(self._ranks())

    def signal_ranks(self, number: int, *, only_if_caught: bool = False) -> bool:
        """Whether any rank got it. Launchers are left out: USR1 kills torchrun."""
        ranks = [rank for rank in self._ranks() if not only_if_caught or tree.catches(rank, number)]
        tree.send(ranks, number)
        return bool(ranks)

    def kill_now(self) -> None:
        """For a job that is about to do harm. A sweep must follow."""
        if self._root_pid is not None:
            self._stopped |= tree.kill_below(self._root_pid)

    def await_saves(self, grace: Grace) -> None:
        stopping.await_saves(self._processes, grace)

    def wind_down(self, grace: Grace) -> None:
        """Asks the ranks to end, and waits. Not the launchers: srun and mpirun cut the grace short."""
        ranks = self._ranks()
        self._stopped.update(rank.pid for rank in ranks)
        stopping.wind_down(ranks, self._processes, grace)

    def await_leftovers(self) -> None:
        """A command that succeeded may leave an upload or a copy running; that is given time to finish."""
        stopping.wait_while_active(self._processes, _LEFTOVER_GRACE)

    def sweep(self, grace: Grace) -> bool:
        """Ends all that is left, and waits for its GPU memory. Gives whether that is confirmed."""
        processes = self._processes()
        tree.send(
            [process for process in processes if process.pid in self._stopped], 9
        )  # they had their grace
        rest = [process for process in processes if process.pid not in self._stopped]
        if grace.idle <= FAILED.idle:
            grace = replace(grace, idle=min(grace.idle, _LAUNCHER_GRACE), computing=0)
        stopping.wind_down(rest, self._processes, grace)
        gone = stopping.kill_all(self._processes)
        pids = self._stopped | {process.pid for process in processes}
        return gone and (not pids or gpus.wait_for_release(pids, _GPU_RELEASE))

    @staticmethod
    def fault(run_dir: Path, expected_gpus: int | None) -> str | None:
        return health.node_fault(run_dir, expected_gpus)
