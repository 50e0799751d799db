"""Stops an attempt's processes on every node, as gently as its ending calls for."""

from collections.abc import Awaitable, Callable, Coroutine
from functools import partial
from typing import TYPE_CHECKING, Any

import anyio
from anyio.to_thread import run_sync
from msgspec.structs import replace

from guarded_run.cluster.roles import node_name
from guarded_run.judging.account import Account
from guarded_run.planning.budgets import INTERRUPTIONS
from guarded_run.process.grace import CANCELLED, FAILED, Grace
from guarded_run.process.job import Job
from guarded_run.supervisor.ending import Ending
from guarded_run.supervisor.run import Run

if TYPE_CHECKING:
    from guarded_run.cluster.this_node import ThisNode

_SIGNAL_SHARE = 0.7  # of the grace; the rest follows TERM
_LAST_WORDS = 5.0


async def first_of(*waits: Callable[[], Awaitable[object]]) -> None:
    async def finish(wait: Callable[[], Awaitable[object]]) -> None:
        await wait()
        tasks.cancel_scope.cancel()

    async with anyio.create_task_group() as tasks:
        for wait in waits:
            tasks.start_soon(finish, wait)


class Halt:
    def __init__(
        self, run: Run, job: Job, node: Callable[[], "ThisNode"], account: Account, ending: Ending
    ) -> None:
        self._run, self._job, self._node, self._account, self._ending = run, job, node, account, ending
        self._is_planned = ending.by == "guard" and ending.cause in INTERRUPTIONS
        has_succeeded = ending.by == "job" and job.exit_code == 0 and not ending.host
        self._has_succeeded = has_succeeded
        # Reaching them costs a scheduler call.
        self._others = None if has_succeeded or (run.settings.observe and ending.by == "job") else run.others

    async def carry_out(self) -> list[str]:
        """Gives the hosts where ranks may be left."""
        if self._has_succeeded:
            with anyio.move_on_after(0.1):
                await self._job.emptied.wait()
                return []
            leftovers = partial(run_sync, self._node().await_leftovers, abandon_on_cancel=True)
            await first_of(leftovers, self._run.interruptions.must_stop.wait)
        if self._ending.cause in INTERRUPTIONS:
            if self._others:
                self._others.unite()
            await self._ask_for_checkpoint()
        if self._others:
            # No rank may end while any node saves: its launcher would end the rest.
            await self._everywhere(self._node().await_saves, self._others.await_saves)
            await self._everywhere(self._node().wind_down, self._others.wind_down)
        else:
            await run_sync(self._node().wind_down, self._grace())
        grace = replace(self._grace(), idle=min(self._grace().idle, CANCELLED.idle))
        unconfirmed = [] if await run_sync(self._node().sweep, grace) else [node_name()]
        if self._others:
            unconfirmed += await self._others.sweep(grace)
        with anyio.move_on_after(1):
            await self._job.exited.wait()
        return unconfirmed

    async def _everywhere(
        self, here: Callable[[Grace], None], there: Callable[[Grace], Coroutine[Any, Any, None]]
    ) -> None:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(there, self._grace())
            await run_sync(here, self._grace())

    def _grace(self) -> Grace:
        grace, deadline = self._ending.grace, self._run.deadline
        if self._is_planned:
            left = max(deadline.grace_left(), FAILED.idle)
            return Grace(idle=left, computing=left, saving=left)
        if self._ending.by == "signal":
            return grace
        return replace(grace, saving=min(grace.saving, max(deadline.left() - _LAST_WORDS, grace.idle)))

    async def _ask_for_checkpoint(self) -> None:
        run = self._run
        if (number := run.settings.checkpoint_signal) is None:
            return
        saves = self._account.progress.checkpoints
        run.recorder.log("checkpoint-signal", signal=number.name)
        here = partial(run_sync, self._node().signal_ranks, number)
        await (run.others.signal_together(number, here) if run.others else here())
        with anyio.move_on_after(
            run.deadline.grace_left() * _SIGNAL_SHARE if self._is_planned else CANCELLED.idle
        ):
            while not (self._job.exited.is_set() or self._has_saved_since(saves)):  # noqa: ASYNC110
                await anyio.sleep(0.05)

    def _has_saved_since(self, saves: int) -> bool:
        """The announcement may come before the save; a later step shows that it is over."""
        progress = self._account.progress
        return progress.checkpoints > saves and (progress.last_step_at or 0) > (progress.checkpoint_at or 0)
