"""The job's other nodes, as the guard that decides sees them."""

from collections.abc import Awaitable, Callable, Mapping
from typing import NamedTuple, Protocol

from guarded_run.commands.launch import LaunchHistory
from guarded_run.judging.samples import Sample
from guarded_run.process.grace import Grace
from guarded_run.reading.origins import Origin


class FollowerEnd(NamedTuple):
    host: str
    exit_code: int | None  # None: its guard was lost
    signalled: bool = False  # its guard was sent TERM
    rank: int | None = None  # where its command is itself one rank


class OtherNodes(Protocol):
    """Every coroutine returns in bounded time, but for the two that wait for an end."""

    def begin(self, variables: Mapping[str, str], history: LaunchHistory) -> None:
        """An attempt starts: `variables` are the GUARDED_RUN_* ones, and `history` has the corrections."""

    def take_output(self) -> list[tuple[str, bytes, Origin]]:
        """New output that does not pass through this guard, as (source, bytes, origin). Never blocks.

        A command's last words are here by the time that its end is told.
        """

    async def failure(self) -> FollowerEnd:
        """Waits until a following guard's command fails, or that guard is lost. Perhaps for ever."""

    async def completion(self) -> None:
        """Waits until every following guard's command has ended. At once if there are none."""

    async def sample(self) -> Sample:
        """Of the other nodes only."""

    async def signal_ranks(self, number: int, *, only_if_caught: bool = False) -> bool:
        """`ThisNode.signal_ranks` on each."""

    async def signal_together(self, number: int, here: Callable[[], Awaitable[object]]) -> None:
        """Signals their ranks, and calls `here` at the same moment: ranks must save at the same step."""

    async def await_saves(self, grace: Grace) -> None:
        """`ThisNode.await_saves` on each. Once one node's ranks end, the launcher kills the others'."""

    async def wind_down(self, grace: Grace) -> None:
        """`ThisNode.wind_down` on each, at the same time as here."""

    async def sweep(self, grace: Grace) -> list[str]:
        """`ThisNode.sweep` on each, after the one here. Gives the hosts where the end is not confirmed."""

    async def faults(self, expected_gpus: int | None) -> dict[str, str]:
        """`ThisNode.fault` on each: the hosts that are unfit, with the reason."""

    def restart_obstacle(self) -> str | None:
        """Why the job cannot be launched again in place."""

    def requeue_obstacle(self, *, planned: bool = False) -> str | None:
        """Why the job must not be requeued. `planned`: for a time limit or a preemption, after `unite`."""

    def unite(self) -> None:
        """The allocation ends for every task, so even independent ones stop together, if they all can."""

    async def close(self, exit_code: int) -> None:
        """The run is over here; the summary is written."""
