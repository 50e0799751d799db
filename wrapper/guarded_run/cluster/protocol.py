"""The job's other nodes, as the guard that decides sees them."""

from collections.abc import Mapping
from typing import NamedTuple, Protocol

from guarded_run.commands.launch import Launch, LaunchHistory
from guarded_run.judging.samples import Sample
from guarded_run.process.grace import Grace
from guarded_run.reading.origins import Origin


class FollowerEnd(NamedTuple):
    host: str
    exit_code: int | None  # None: its guard was lost
    signalled: bool = False  # its guard was sent TERM


class OtherNodes(Protocol):
    """Every coroutine returns in bounded time, but for the two that wait for an end."""

    def outputs(self, attempt: int) -> Mapping[str, Origin]:
        """Files (or globs) that will hold output which does not pass through this guard. Asked before `begin`."""

    async def begin(
        self, attempt: int, variables: Mapping[str, str], launch: Launch, history: LaunchHistory
    ) -> None:
        """An attempt starts. `variables` are the GUARDED_RUN_* ones, with the tag."""

    async def failure(self) -> FollowerEnd:
        """Waits until a following guard's command fails, or that guard is lost. Perhaps for ever."""

    async def completion(self) -> None:
        """Waits until every following guard's command has ended. At once if there are none."""

    async def sample(self) -> Sample: ...

    async def signal_ranks(self, number: int) -> None: ...

    async def wind_down(self, grace: Grace) -> None:
        """`ThisNode.wind_down` on each, at the same time as here."""

    async def sweep(self, grace: Grace) -> list[str]:
        """`ThisNode.sweep` on each, after the one here. Gives the hosts where the end is not confirmed."""

    async def faults(self) -> dict[str, str]:
        """`ThisNode.fault` on each: the hosts that are unfit, with the reason."""

    async def close(self, exit_code: int) -> None:
        """The run is over here; the summary is written."""
