"""The other nodes of `guarded-run -- srun ...`: reached through agents, which start when first needed."""

import contextlib
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping
from pathlib import Path

import anyio
from msgspec.structs import replace

from guarded_run.cluster.exchange import HEAD, Exchange
from guarded_run.cluster.head import Head, until
from guarded_run.cluster.messages import Answer, Kind, Request, Start
from guarded_run.cluster.protocol import FollowerEnd
from guarded_run.cluster.roles import node_name
from guarded_run.commands.launch import LaunchHistory
from guarded_run.process.grace import Grace
from guarded_run.process.job import original_environment
from guarded_run.reading.origins import Origin
from guarded_run.records.files import open_for_append
from guarded_run.schedulers.protocol import Allocation, Scheduler

_RETRY_AFTER = (0, 15, 60, 300, 1800)  # each start is a job step, and a busy controller pays for it
_LEAVING = 2.0


class Agents(Head):
    def __init__(
        self, scheduler: Scheduler, allocation: Allocation, run_dir: Path, note: Callable[[str], None]
    ) -> None:
        super().__init__(len(allocation.nodes))
        self._scheduler, self._allocation, self._note = scheduler, allocation, note
        self._run_dir = run_dir.absolute()
        self._folder: Path | None = None
        self._launcher: subprocess.Popen[bytes] | None = None
        self._launches = 0
        self._prefix = "agent-"
        self._next_launch_at = 0.0
        self._wanted = False
        self._complained = False

    def begin(self, variables: Mapping[str, str], history: LaunchHistory) -> None:
        self._order(replace(self._orders, start=Start(count=0, variables=dict(variables)), requests={}))

    def take_output(self) -> list[tuple[str, bytes, Origin]]:
        return []

    async def failure(self) -> FollowerEnd:
        await anyio.sleep_forever()
        raise AssertionError

    async def completion(self) -> None:
        return

    async def sweep(self, grace: Grace) -> list[str]:
        unconfirmed = await super().sweep(grace)
        # An agent's death may have shown only now.
        return await super().sweep(grace) if unconfirmed and self._are_due() else unconfirmed

    def unite(self) -> None:
        return

    def restart_obstacle(self) -> str | None:
        return None

    def requeue_obstacle(self, *, planned: bool = False) -> str | None:
        return None

    async def close(self, exit_code: int) -> None:
        await self._finish(exit_code)
        with anyio.move_on_after(_LEAVING):
            await until(lambda: not self._running())
        self._end_launcher()
        if self._folder:
            with anyio.move_on_after(_LEAVING):
                await anyio.to_thread.run_sync(_remove, self._folder, abandon_on_cancel=True)

    async def _ask(self, kind: Kind, request: Request, limit: float) -> dict[str, Answer]:
        if self._are_due():
            self._wanted, self._expected_until = True, time.monotonic() + self._pace.arrival
        if self._thread.ident is None:
            self._thread.start()
        answers = await super()._ask(kind, request, limit)
        if kind == "sample" and not answers and self._hosts_but(set()) and not self._complained:
            self._complained = True
            self._note(f"cannot look at the other nodes: {self._trouble or 'no answer yet'}")
        return answers

    def _are_due(self) -> bool:
        elsewhere = (peer for name, peer in self._peers.items() if not self._is_here(name))
        are_all_there = self._running() and all(map(self._is_there, elsewhere))
        return not are_all_there and time.monotonic() >= self._next_launch_at

    def _is_here(self, name: str) -> bool:
        return name == self._prefix + node_name()

    def _running(self) -> bool:
        return self._launcher is not None and self._launcher.poll() is None

    def _more_may_come(self) -> bool:
        if self._wanted:
            return time.monotonic() < self._expected_until
        return self._launcher is not None and super()._more_may_come()

    def _hosts_but(self, names: set[str]) -> list[str]:
        reached = {report.host for name, report in self._reports.items() if name in names} | {node_name()}
        agents = [name for name in self._reports if name in names or self._is_here(name)]
        if len(agents) >= self._members:  # whatever the nodes call themselves
            return []
        known = set(self._allocation.nodes)
        nodes = {host if host in known else self._allocation.node_named(host) for host in reached}
        return [node for node in self._allocation.nodes if node not in nodes]

    def _open(self) -> Exchange:
        (parent := self._run_dir / "nodes").mkdir(mode=0o700, exist_ok=True)
        self._folder = Path(tempfile.mkdtemp(prefix="agents-", dir=parent))
        exchange = Exchange(self._folder)
        exchange.claim(HEAD)
        return exchange

    def _each_round(self, exchange: Exchange) -> None:
        log = exchange.path / "launcher.log"
        if self._launcher and not self._running():
            self._peers, self._launcher = {}, None
            with contextlib.suppress(OSError), log.open(errors="replace") as file:
                self._trouble = file.readline(300).strip()
        if self._wanted:
            try:
                self._launch(exchange, log)
            except OSError as error:
                self._trouble = str(error)
            self._wanted = False

    def _launch(self, exchange: Exchange, log: Path) -> None:
        self._end_launcher()
        self._next_launch_at = time.monotonic() + _RETRY_AFTER[min(self._launches, len(_RETRY_AFTER) - 1)]
        self._launches += 1
        self._prefix, self._peers, self._reports = f"agent-{self._launches:04}-", {}, {}
        # -P keeps the job's folder, and any `select.py` in it, off the agent's path.
        agent = [
            sys.executable,
            "-P",
            "-m",
            "guarded_run.cluster.agent",
            str(self._run_dir),
            str(exchange.path),
        ]
        argv = self._scheduler.on_every_node([*agent, self._prefix, str(self._members), node_name()])
        if argv is None:
            self._trouble = f"{self._scheduler.name} offers no way to run a command on them"
            return
        log.unlink(missing_ok=True)
        with open(open_for_append(log), "wb") as output:
            self._launcher = subprocess.Popen(
                argv,
                env=original_environment(),
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                start_new_session=True,  # out of Ctrl-C's reach
            )

    def _end_launcher(self) -> None:
        if (launcher := self._launcher) and launcher.poll() is None:
            os.killpg(launcher.pid, signal.SIGKILL)  # it may be a shell around the site's launcher
            with contextlib.suppress(subprocess.TimeoutExpired):
                launcher.wait(_LEAVING)


def _remove(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)
    with contextlib.suppress(OSError):
        os.rmdir(folder.parent)
