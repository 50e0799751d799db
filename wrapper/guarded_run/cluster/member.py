"""The far end of the exchange: it carries out the deciding guard's requests on this node."""

import os
import threading
import time
from collections.abc import Mapping
from pathlib import Path

from msgspec.structs import replace

from guarded_run.cluster.exchange import HEAD, Exchange, Pace, Peer
from guarded_run.cluster.messages import Answer, Kind, Orders, Report, Request
from guarded_run.cluster.this_node import ThisNode
from guarded_run.commands.layout import visible_gpus
from guarded_run.commands.words import number

_HEAD_SILENCE = 60.0


def gpus_due(on_first_node: int | None, environ: Mapping[str, str]) -> int | None:
    """Slurm may give this node, step or task fewer, and then hides the rest."""
    shares = [on_first_node or 0, visible_gpus(environ)]
    if "SLURM_JOB_GPUS" in environ or "SLURM_STEP_GPUS" in environ:
        shares.append(number(environ.get("SLURM_GPUS_ON_NODE")) or 0)
    return min(share for share in shares if share is not None) or None


class Member:
    def __init__(self, exchange: Exchange, name: str, pace: Pace, run_dir: Path) -> None:
        self.exchange = exchange
        self.head = Peer(exchange, HEAD, Orders, pace)
        self._name, self._pace, self._run_dir = name, pace, run_dir
        self._taken: dict[Kind, int] = {}
        self._answers: dict[Kind, Answer] = {}
        self._told: Report | None = None
        self._told_at = 0.0
        self._beat = 0

    @property
    def head_is_lost(self) -> bool:
        return self.head.gone or self.head.silence > _HEAD_SILENCE

    def listen(self) -> Orders | None:
        self.exchange.refresh()
        self.head.look()
        return self.head.message

    def obey(self, orders: Orders, node: ThisNode) -> None:
        """Returns at once. A request may overtake an earlier one, as a second Ctrl-C does."""
        for kind, request in orders.requests.items():
            if self._taken.get(kind) != request.serial:
                self._taken[kind] = request.serial
                threading.Thread(target=self._carry_out, args=(kind, request, node), daemon=True).start()

    def answers(self) -> dict[Kind, Answer]:
        """Those that are still wanted."""
        wanted = self.head.message.requests if self.head.message else {}
        return {kind: answer for kind in wanted if (answer := self._answers.get(kind))}

    def tell(self, report: Report) -> None:
        now = time.monotonic()
        if report != self._told or now - self._told_at >= self._pace.beat:
            self._beat += 1
            if self.exchange.write(self._name, replace(report, beat=self._beat)):
                self._told, self._told_at = report, now

    def _carry_out(self, kind: Kind, request: Request, node: ThisNode) -> None:
        answer = Answer(request.serial)
        try:
            match kind:
                case "sample":
                    answer = replace(answer, sample=node.sample())
                case "signal":
                    time.sleep(min(max(request.at - time.time(), 0), self._pace.notice))  # clocks can differ
                    reached = node.signal_ranks(request.signal, only_if_caught=request.only_if_caught)
                    answer = replace(answer, yes=reached)
                case "await_saves":
                    node.await_saves(request.grace)
                case "wind_down":
                    node.wind_down(request.grace)
                case "sweep":
                    answer = replace(answer, yes=node.sweep(request.grace))
                case "fault":
                    gpus = gpus_due(request.expected_gpus, os.environ)
                    answer = replace(answer, fault=node.fault(self._run_dir, gpus))
        finally:  # after a fault of our own, the empty answer means "not seen" or "not confirmed"
            if self._taken[kind] == request.serial:
                self._answers[kind] = answer
