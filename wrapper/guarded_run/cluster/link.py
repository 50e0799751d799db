"""A following guard's end of the exchange. One thread does the file work, which may stall for long."""

import contextlib
import itertools
import threading
import time
from collections.abc import Callable
from pathlib import Path

from msgspec.structs import replace

from guarded_run.cluster.connections import outside_connections, search_interval
from guarded_run.cluster.exchange import HEAD, Exchange, Pace
from guarded_run.cluster.followers import session_folder, task_name
from guarded_run.cluster.member import Member
from guarded_run.cluster.messages import Orders, Report
from guarded_run.cluster.roles import Role
from guarded_run.cluster.spool import Spool
from guarded_run.cluster.this_node import ThisNode

_MOST_CONNECTIONS = 64
_HEADS_LAST_WORK = 60.0


class Link:
    """`report` gives what the follower has to say; it is called in the thread."""

    def __init__(self, role: Role, run_dir: Path, report: Callable[[], Report]) -> None:
        self.pace = Pace(role.guards - 1)
        self.orders: Orders | None = None
        self.head_is_lost = False
        self.spool = Spool(role.guards)
        self.attempt: tuple[int, ThisNode] | None = None  # the `Start` that is running here
        self._role, self._run_dir, self._report = role, run_dir, report
        self._name = task_name(role.index)
        self._connections: tuple[str, ...] = ()
        self._began_at, self._searched_at = time.monotonic(), 0.0
        self._swept = -1  # the attempt whose output is all handed over
        self._leaving = threading.Event()
        self._thread = threading.Thread(target=self._work, name="exchange", daemon=True)
        self._thread.start()

    def leave(self) -> None:
        self._leaving.set()

    @property
    def has_left(self) -> bool:
        return not self._thread.is_alive()

    def _work(self) -> None:
        try:
            while not (member := self._join()):
                if self._leaving.wait(self.pace.look):
                    return
            while not self._leaving.is_set():
                self._round(member)
                self._leaving.wait(self.pace.look)
            self._part(member)
        finally:
            self.head_is_lost = True

    def _join(self) -> Member | None:
        """The deciding guard makes the folder."""
        for turn in itertools.count():
            exchange = Exchange(session_folder(self._run_dir, self._role, turn))
            try:
                exchange.claim(self._name)
            except FileExistsError:
                continue
            except OSError:
                for folder in reversed(exchange.path.parents[:4]):
                    Exchange(folder).refresh()
                break
            return Member(exchange, self._name, self.pace, self._run_dir)
        return None

    def _round(self, member: Member, *, left: bool = False) -> None:
        self.orders = orders = member.listen()
        self.head_is_lost = member.head_is_lost
        # Both are taken before the output is flushed, so that an end is never told before its last words.
        report, answers = self._report(), member.answers()
        if orders and orders.one_job:
            self._connections = ()
            if (attempt := self.attempt) and orders.start and orders.start.count == attempt[0]:
                member.obey(orders, attempt[1])
                if self._swept != attempt[0]:
                    is_over = report.exit_code is not None or "sweep" in answers
                    self.spool.flush(self._spool_path(member), last_words=is_over)
                    self._swept = attempt[0] if "sweep" in answers else self._swept
        elif (now := time.monotonic()) >= self._searched_at + search_interval(now - self._began_at):
            self._searched_at = now
            self._connections = tuple(outside_connections()[:_MOST_CONNECTIONS]) or self._connections
        member.tell(replace(report, answers=answers, connections=self._connections, left=left))

    def _part(self, member: Member) -> None:
        if not self.orders or self.orders.exit_code is None:
            self._round(member, left=True)
            return
        member.exchange.remove(self._name)
        with contextlib.suppress(OSError):
            self._spool_path(member).unlink()
        if self.orders.one_job and self.orders.exit_code:
            # With --kill-on-bad-exit, the first task to fail would cut the deciding guard's last work short.
            give_up_at = time.monotonic() + _HEADS_LAST_WORK
            while member.exchange.is_locked(HEAD) and time.monotonic() < give_up_at:
                time.sleep(self.pace.look)

    def _spool_path(self, member: Member) -> Path:
        return member.exchange.path / f"{self._name}.log"
