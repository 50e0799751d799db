"""The other tasks of `srun guarded-run -- ...`, each with a guard of its own, as task 0's guard sees them."""

import copy
import glob
import itertools
import shutil
import time
from collections import deque
from collections.abc import Callable, Mapping
from pathlib import Path

from msgspec.structs import replace

from guarded_run.cluster.connections import outside_connections, search_interval
from guarded_run.cluster.exchange import HEAD, Exchange
from guarded_run.cluster.head import Head, until
from guarded_run.cluster.messages import Answer, Kind, Request, Start
from guarded_run.cluster.protocol import FollowerEnd
from guarded_run.cluster.roles import Role
from guarded_run.commands.launch import LaunchHistory
from guarded_run.judging.samples import Sample
from guarded_run.process.grace import Grace
from guarded_run.process.tail import Tail
from guarded_run.reading.origins import Origin

_BACKLOG = 16 << 20
_PAUSE_LASTS = 30.0  # after a sample was wanted


def session_folder(run_dir: Path, role: Role, turn: int) -> Path:
    """`turn` tells guards apart that one step runs one after the other."""
    return run_dir / "nodes" / f"{role.session}-{turn}"


def task_name(index: int) -> str:
    return f"task-{index}"


class Followers(Head):
    def __init__(self, role: Role, run_dir: Path, note: Callable[[str], None]) -> None:
        super().__init__(role.guards - 1)
        self._role, self._run_dir, self._note = role, run_dir, note
        self._prefix = "task-"
        self._names = [task_name(index) for index in range(1, role.guards)]
        self._orders = replace(self._orders, one_job=role.one_job)
        self._count = 0
        self._tail: Tail = Tail(())
        self._output: deque[tuple[str, bytes, Origin]] = deque()
        self._notices: list[bytes] = []
        self._read = self._taken = 0
        self._began_at = self._searched_at = 0.0
        self._connections: set[str] = set()
        self._connected: set[str] = set()
        self._paused_until = 0.0
        self._roll_called = False

    def begin(self, variables: Mapping[str, str], history: LaunchHistory) -> None:
        self.take_output()  # the last attempt's
        self._count += 1
        self._paused_until = 0.0
        start = Start(count=self._count, variables=dict(variables), history=copy.deepcopy(history))
        self._order(replace(self._orders, start=start, requests={}))
        if self._count == 1:
            self._began_at = time.monotonic()
            self._expected_until = self._began_at + self._pace.arrival
            self._thread.start()

    def take_output(self) -> list[tuple[str, bytes, Origin]]:
        self._review()
        chunks = [self._output.popleft() for _ in range(len(self._output))]
        self._taken += sum(len(data) for _, data, _ in chunks)
        notices, self._notices = self._notices, []
        return chunks + [("guard", notice, Origin()) for notice in notices]

    async def failure(self) -> FollowerEnd:
        while not (end := self._first_failure()):
            await until(self._first_failure, self._pace.look / 2)
        return end

    async def completion(self) -> None:
        self._paused_until = float("inf")

        def all_done() -> bool:
            running = (peer for name, peer in self._peers.items() if self._exit_code(name) is None)
            return not self._more_may_come() and not any(map(self._is_there, running))

        await until(
            lambda: not self._one_job or (all_done() and not self._first_failure()), self._pace.look / 5
        )

    async def sample(self) -> Sample:
        self._paused_until = max(self._paused_until, time.monotonic() + _PAUSE_LASTS + self._pace.silence)
        sample = await super().sample()
        if self._one_job:
            return sample
        # They may be at work for task 0 all the same, in a way that we do not see.
        return Sample(
            (), tuple(self._hosts_but({name for name in self._names if self._exit_code(name) is not None}))
        )

    async def signal_ranks(self, number: int, *, only_if_caught: bool = False) -> bool:
        # Such a signal is being passed on, and each guard has had it from the scheduler.
        return not only_if_caught and await super().signal_ranks(number)

    async def sweep(self, grace: Grace) -> list[str]:
        if not self._one_job:
            return []
        unconfirmed = await super().sweep(grace)
        # Else the cause would be whatever the ranks that missed it have said.
        lost = (
            report for name, report in self._reports.items() if self._peers[name].gone and not report.left
        )
        if report := next(lost, None):
            self._notices.append(f"guarded-run: the guard on {report.host} is lost\n".encode())
        return unconfirmed

    def restart_obstacle(self) -> str | None:
        if not self._one_job:
            return "the step's other tasks were not seen to work with this one, and are left alone"
        if absent := self._hosts_but({name for name, peer in self._peers.items() if self._is_there(peer)}):
            return f"no guard answers on {_some(absent)}"
        return None

    def requeue_obstacle(self, *, planned: bool = False) -> str | None:
        running = [peer for name, peer in self._peers.items() if self._exit_code(name) is None]
        if self._one_job or (planned and sum(map(self._is_there, running)) == self._members):
            return None
        return "it would run the step's other tasks again"

    def unite(self) -> None:
        if self.requeue_obstacle(planned=True) is None:
            self._order(replace(self._orders, one_job=True))

    async def close(self, exit_code: int) -> None:
        if not self._count:  # nothing is to be launched, on any node
            self._order(replace(self._orders, one_job=True, exit_code=exit_code))
            self._thread.start()
        await self._finish(exit_code)

    @property
    def _one_job(self) -> bool:
        self._review()
        return self._orders.one_job

    def _review(self) -> None:
        if not self._orders.one_job and len(self._connected) == self._members:
            self._order(replace(self._orders, one_job=True))
        if self._count and not self._roll_called and not self._more_may_come():
            self._roll_called = True
            if absent := self._hosts_but(set(self._reports)):
                self._note(f"no word from {_some(absent)}; is {self._run_dir} shared by all nodes?")

    def _exit_code(self, name: str) -> int | None:
        report = self._reports.get(name)
        return report.exit_code if report and report.count == self._count else None

    def _first_failure(self) -> FollowerEnd | None:
        if not self._one_job:
            return None
        ends = []
        for name, report in self._reports.items():
            code = self._exit_code(name)
            # A file server can drop the lock of a node that is well, so the job must have paused too.
            lost = code is None and self._peers[name].gone and time.monotonic() < self._paused_until
            lost |= code is None and report.left
            if code or lost or report.signalled:
                ends.append(FollowerEnd(report.host, code, report.signalled, report.origin.rank))
        # A rank that was killed says nothing; those that miss it exit with 1.
        return max(ends, key=lambda end: (end.signalled, end.exit_code is None, end.exit_code), default=None)

    async def _ask(self, kind: Kind, request: Request, limit: float) -> dict[str, Answer]:
        return await super()._ask(kind, request, limit) if self._one_job else {}

    def _hosts_but(self, names: set[str]) -> list[str]:
        reports = self._reports
        hosts = (reports[name].host if name in reports else name for name in self._names if name not in names)
        return list(dict.fromkeys(hosts))

    def _open(self) -> Exchange:
        (self._run_dir / "nodes").mkdir(mode=0o700, exist_ok=True)
        for earlier in (self._run_dir / "nodes").iterdir():
            if not earlier.name.startswith(f"{self._role.session}-"):
                shutil.rmtree(earlier, ignore_errors=True)
        folders = (session_folder(self._run_dir, self._role, turn) for turn in itertools.count())
        exchange = Exchange(next(folder for folder in folders if not folder.exists()))
        exchange.path.mkdir(mode=0o700)
        exchange.claim(HEAD)
        self._tail = Tail([f"{glob.escape(str(exchange.path))}/task-*.log"])
        return exchange

    def _each_round(self, exchange: Exchange) -> None:
        if self._orders.one_job:
            self._read_output()
        elif (now := time.monotonic()) >= self._searched_at + search_interval(now - self._began_at):
            self._searched_at = now
            # What was seen last stays: a crash closes the connections before it is told.
            self._connections = set(outside_connections(reverse=True)) or self._connections
            for name, peer in self._peers.items():
                if peer.message and self._connections.intersection(peer.message.connections):
                    self._connected.add(name)

    def _read_output(self) -> None:
        self._tail.discover()
        if self._read - self._taken > _BACKLOG:
            return
        for _, path, data in self._tail.sweep():
            if data:
                peer = self._peers.get(Path(path).stem)
                self._output.append((path, data, peer.message.origin if peer and peer.message else Origin()))
                self._read += len(data)


def _some(hosts: list[str]) -> str:
    return ", ".join(hosts[:4]) + (f" and {len(hosts) - 4} more" if len(hosts) > 4 else "")
