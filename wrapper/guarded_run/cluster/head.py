"""The deciding guard's end of the exchange. One thread does the file work, which may stall for long."""

import itertools
import threading
import time
from collections.abc import Awaitable, Callable, Mapping

import anyio
from msgspec.structs import replace

from guarded_run.cluster.exchange import HEAD, Exchange, Pace, Peer
from guarded_run.cluster.messages import Answer, Kind, Orders, Report, Request
from guarded_run.judging.samples import Sample
from guarded_run.process.grace import Grace

_BEAT = 1.0
_LAST_WRITE = 5.0
_SAMPLE_TIME = 15.0
_SIGNAL_TIME = 15.0
_CHECK_TIME = 60.0
_STOP_TIME = 100.0  # beyond the grace: KILL, and the release of GPU memory


async def until(condition: Callable[[], object], interval: float = 0.02) -> None:
    while not condition():  # noqa: ASYNC110 - it is set by a thread that must never wait for the loop
        await anyio.sleep(interval)


class Head:
    """Asks the members, and gathers their answers. A subclass says who they are."""

    def __init__(self, members: int) -> None:
        self._members = members
        self._pace = Pace(members)
        self._orders = Orders()
        self._prefix = ""  # of the members' names
        # The thread replaces these whole, so that the event loop may read them.
        self._peers: Mapping[str, Peer[Report]] = {}
        self._reports: Mapping[str, Report] = {}
        self._serials = itertools.count(1)
        self._expected_until = 0.0  # until then, members that have not been heard are waited for
        self._trouble = ""
        self._wake = threading.Event()
        self._thread = threading.Thread(target=self._work, name="exchange", daemon=True)

    async def sample(self) -> Sample:
        answers = await self._ask("sample", Request(), _SAMPLE_TIME)
        samples = {name: answer.sample for name, answer in answers.items() if answer.sample}
        return Sample(tuple(samples.values()), tuple(self._hosts_but(set(samples))))

    async def signal_ranks(self, number: int, *, only_if_caught: bool = False) -> bool:
        return await self._signal(Request(signal=number, only_if_caught=only_if_caught))

    async def signal_together(self, number: int, here: Callable[[], Awaitable[object]]) -> None:
        await self._ask("ping", Request(), _SIGNAL_TIME)
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(self._signal, Request(signal=number, at=time.time() + self._pace.notice))
            await anyio.sleep(self._pace.notice)
            await here()

    async def _signal(self, request: Request) -> bool:
        return any(answer.yes for answer in (await self._ask("signal", request, _SIGNAL_TIME)).values())

    async def await_saves(self, grace: Grace) -> None:
        await self._ask(
            "await_saves", Request(grace=grace), min(grace.saving, grace.saving / 2 + _SIGNAL_TIME)
        )

    async def wind_down(self, grace: Grace) -> None:
        await self._ask("wind_down", Request(grace=grace), grace.saving + _SIGNAL_TIME)

    async def sweep(self, grace: Grace) -> list[str]:
        answers = await self._ask("sweep", Request(grace=grace), grace.saving + _STOP_TIME)
        return self._hosts_but({name for name, answer in answers.items() if answer.yes})

    async def faults(self, expected_gpus: int | None) -> dict[str, str]:
        answers = await self._ask("fault", Request(expected_gpus=expected_gpus), _CHECK_TIME)
        faults = {name: answer.fault for name, answer in answers.items() if answer.fault}
        return {report.host: faults[name] for name, report in self._reports.items() if name in faults}

    def _open(self) -> Exchange:
        """Makes the folder. Runs in the thread."""
        raise NotImplementedError

    def _hosts_but(self, names: set[str]) -> list[str]:
        """The hosts of all members, heard or not, but for these."""
        raise NotImplementedError

    def _each_round(self, exchange: Exchange) -> None:
        """Runs in the thread, after the reports are read and before they count."""

    def _order(self, orders: Orders) -> None:
        self._orders = orders
        self._wake.set()

    def _is_there(self, peer: Peer[Report]) -> bool:
        report = self._reports.get(peer.name)
        is_away = peer.gone or peer.silence > self._pace.silence or (report and report.left)
        return not is_away and self._thread.is_alive()

    def _more_may_come(self) -> bool:
        return len(self._reports) < self._members and time.monotonic() < self._expected_until

    async def _ask(self, kind: Kind, request: Request, limit: float) -> dict[str, Answer]:
        request = replace(request, serial=next(self._serials))
        self._order(replace(self._orders, requests=self._orders.requests | {kind: request}))
        answers: dict[str, Answer] = {}

        def all_in() -> bool:
            more_may_come = self._more_may_come()
            for name, report in self._reports.items():
                if (answer := report.answers.get(kind)) and answer.serial >= request.serial:
                    answers[name] = answer
            awaited = (peer for name, peer in self._peers.items() if name not in answers)
            return not more_may_come and not any(map(self._is_there, awaited))

        try:
            with anyio.move_on_after(limit + 2 * self._pace.round_trip):
                await until(all_in, self._pace.look / 5)
        finally:
            still_open = {kind: other for kind, other in self._orders.requests.items() if other != request}
            self._order(replace(self._orders, requests=still_open))
        return answers

    async def _finish(self, exit_code: int) -> None:
        self._order(Orders(one_job=self._orders.one_job, exit_code=exit_code))
        with anyio.move_on_after(_LAST_WRITE + self._pace.round_trip):
            await until(lambda: not self._thread.is_alive(), 0.005)

    def _work(self) -> None:
        while True:
            try:
                exchange = self._open()
                break
            except OSError as error:
                self._expected_until = 0.0
                self._trouble = f"cannot write to the run folder: {error.strerror}"
                if self._orders.exit_code is not None:
                    return
                time.sleep(_BEAT)
        published, published_at, beats = None, 0.0, itertools.count(1)
        while True:
            self._wake.clear()
            orders = self._orders
            due = orders is not published or time.monotonic() - published_at >= _BEAT
            if due and exchange.write(HEAD, replace(orders, beat=next(beats), members=self._prefix)):
                published, published_at = orders, time.monotonic()
            if orders.exit_code is not None:
                return
            self._look(exchange)
            self._wake.wait(self._pace.look)

    def _look(self, exchange: Exchange) -> None:
        exchange.refresh()
        if len(self._peers) < self._members:
            self._peers = {
                name: self._peers.get(name) or Peer(exchange, name, Report, self._pace)
                for name in exchange.names(self._prefix)
            }
        for peer in self._peers.values():
            peer.look()
        self._each_round(exchange)
        self._reports = {name: peer.message for name, peer in self._peers.items() if peer.message}
