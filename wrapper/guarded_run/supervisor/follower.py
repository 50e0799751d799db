"""The guard of a task other than task 0: it relays its command's output, reports, and obeys.

Whenever task 0's guard is not there to obey, the command runs as it would without a guard.
"""

import os
import signal
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import anyio
from msgspec.structs import replace

from guarded_run.cluster.head import until
from guarded_run.cluster.link import Link
from guarded_run.cluster.messages import Report, Start
from guarded_run.cluster.roles import Role, exit_line, node_name, origin
from guarded_run.cluster.this_node import ThisNode
from guarded_run.commands.launch import Launch, LaunchHistory
from guarded_run.commands.outputs import describe
from guarded_run.process.console import Console
from guarded_run.process.grace import CANCELLED, FAILED, Grace
from guarded_run.process.job import Job
from guarded_run.process.signals import ENDING, Signals
from guarded_run.process.tree import TAG_VARIABLE
from guarded_run.records.folder import RunFolder
from guarded_run.schedulers.detect import detect
from guarded_run.settings import Settings
from guarded_run.supervisor.environment import job_environment
from guarded_run.supervisor.relaunch import Relauncher

_POLL = 0.05
_LATE_LEADER = 600.0  # after a requeue, only task 0's guard knows how the command continues
_LEADERS_TURN = 1.0  # the scheduler's TERM reaches task 0 too, whose guard finds out the reason
_ORDERS_AFTER_TERM = 30.0
_LAST_WORDS = 0.05
_PARTING = 65.0
_KILLED = 128 + signal.SIGKILL


async def follow(
    command: Sequence[str], settings: Settings, role: Role, run_dir: Path, console: Console, signals: Signals
) -> int:
    follower = _Follower(command, settings, role, run_dir, console, signals)
    async with anyio.create_task_group() as tasks:
        tasks.start_soon(follower.take_signals)
        exit_code = await follower.run()
        await follower.leave()
        tasks.cancel_scope.cancel()
    return exit_code


class _Follower:
    def __init__(
        self,
        command: Sequence[str],
        settings: Settings,
        role: Role,
        run_dir: Path,
        console: Console,
        signals: Signals,
    ) -> None:
        self._command, self._settings, self._role = tuple(command), settings, role
        self._run_dir, self._console, self._signals = run_dir, console, signals
        self._replay(LaunchHistory())  # refuses bad settings, as task 0's guard does
        self._state = Report(host=node_name(), origin=origin(role, command, describe(command, os.environ)))
        self._signal: signal.Signals | None = None
        self._signalled_at = float("inf")
        self._node: ThisNode | None = None
        self._outlasted = False  # the run was declared over while our command still ran
        self._link = Link(role, run_dir, self._report)

    async def run(self) -> int:
        start = await self._first_start()
        while start and not self._signal:
            await self._attempt(start)
            start = self._next_start()
        if (fate := self._fate()) is not None and (fate or not self._outlasted):
            return fate
        own = self._state.exit_code
        return 128 + self._signal if self._signal and own in (None, 0, _KILLED) else own or 0

    async def leave(self) -> None:
        self._signalled_at -= _LEADERS_TURN  # its last report must say so
        self._link.leave()
        with anyio.move_on_after(_PARTING if self._fate() else 1 + self._link.pace.round_trip):
            await until(lambda: self._link.has_left, _POLL / 5)

    async def take_signals(self) -> None:
        while True:
            number = (await self._signals.receive()).number
            if number in ENDING and not self._signal:
                self._signal, self._signalled_at = number, time.monotonic()
            elif number not in ENDING and self._node:
                await anyio.to_thread.run_sync(partial(self._node.signal_ranks, number, only_if_caught=True))

    def _report(self) -> Report:
        if time.monotonic() > self._signalled_at + _LEADERS_TURN:
            return replace(self._state, signalled=True)
        return replace(self._state, exit_code=None) if self._signals.endings else self._state

    def _fate(self) -> int | None:
        """The exit code of the run that this task is part of, once that is over."""
        orders = self._link.orders
        return orders.exit_code if orders and orders.one_job and not self._settings.observe else None

    def _is_led(self) -> bool:
        orders = self._link.orders
        is_bound = orders is not None and orders.one_job and orders.exit_code is None
        return is_bound and not self._link.head_is_lost and not self._settings.observe

    def _next_start(self) -> Start | None:
        orders = self._link.orders
        start = orders.start if orders and orders.one_job else None
        return start if start and start.count > self._state.count else None

    def _is_done(self) -> bool:
        return self._state.exit_code is not None and not self._is_led()

    def _must_stop(self) -> bool:
        patience = _ORDERS_AFTER_TERM if self._is_led() else 0
        is_signalled = time.monotonic() >= self._signalled_at + patience
        return is_signalled or bool(self._fate()) or self._next_start() is not None

    async def _first_start(self) -> Start | None:
        is_requeued = (
            detect(os.environ).restarts and await anyio.Path(RunFolder(self._run_dir).state).exists()
        )
        with anyio.move_on_after(_LATE_LEADER if is_requeued else self._link.pace.arrival):
            await until(lambda: self._link.orders or self._signal, _POLL / 5)
        if self._signal or self._fate() is not None:
            return None
        orders = self._link.orders
        if orders and orders.start and (orders.one_job or orders.start.count == 1):
            return orders.start
        if not orders:
            self._say(f"no word from task 0's guard in {self._run_dir}; running the command all the same")
        variables = {TAG_VARIABLE: os.urandom(12).hex(), "GUARDED_RUN_ATTEMPT": "1"}
        return Start(count=1, variables=variables | {"GUARDED_RUN_DIR": str(self._run_dir)})

    def _replay(self, history: LaunchHistory) -> Launch:
        return Relauncher(self._command, self._settings, history, self._run_dir, self._role.guards).replay()

    async def _attempt(self, start: Start) -> None:
        history = None if self._settings.observe else start.history
        launch = self._replay(history) if history else Launch(self._command)
        environ = job_environment(launch, start.variables, self._run_dir)
        self._state = replace(self._state, count=start.count, exit_code=None)
        self._link.spool.discard()
        job = Job(launch.argv, environ, self._console, launch.open_files)
        self._node = node = ThisNode(start.variables[TAG_VARIABLE], job.keeper_pid, search=False)
        self._link.attempt = start.count, node
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(job.watch)
                tasks.start_soon(self._spool_output, job)
                tasks.start_soon(self._await_exit, job, node)
                await until(lambda: self._is_done() or self._must_stop(), _POLL)
                if not job.emptied.is_set():
                    await self._stop(
                        node, replace(CANCELLED, signal=self._signal) if self._signal else FAILED
                    )
                with anyio.move_on_after(1):
                    await until(lambda: self._state.exit_code is not None)
                await anyio.to_thread.run_sync(job.relay.finish)
                tasks.cancel_scope.cancel()
        finally:
            job.close()

    async def _spool_output(self, job: Job) -> None:
        while True:
            await job.relay.arrived.wait()
            while chunk := job.relay.take():
                self._link.spool.add(chunk[1])
                await anyio.lowlevel.checkpoint()

    async def _await_exit(self, job: Job, node: ThisNode) -> None:
        await job.exited.wait()
        self._outlasted = self._fate() is not None
        if job.start_error:
            self._say(f"{self._command[0]}: {job.start_error}")
        orders = self._link.orders
        was_stopped = self._signals.endings or (orders and orders.requests.keys() & {"wind_down", "sweep"})
        await anyio.sleep(_LAST_WORDS)
        if job.exit_code and not was_stopped:
            self._link.spool.add(exit_line(self._role, job.exit_code))
        if job.exit_code == 0 and not job.emptied.is_set():
            await anyio.to_thread.run_sync(node.await_leftovers, abandon_on_cancel=True)
        self._state = replace(self._state, exit_code=_KILLED if job.exit_code is None else job.exit_code)

    async def _stop(self, node: ThisNode, grace: Grace) -> None:
        await anyio.to_thread.run_sync(node.wind_down, grace)
        await anyio.to_thread.run_sync(node.sweep, grace)

    def _say(self, text: str) -> None:
        self._console.say(f"task {self._role.index}: {text}")
