"""Tasks that work together are connected: each rank keeps a connection to rank 0's store or coordinator."""

import contextlib

import psutil


def outside_connections(*, reverse: bool = False) -> list[str]:
    """The TCP connections from this guard's job to other processes, oldest first in each process.

    With `reverse`, they read as they do at the other end.
    """
    ends: list[tuple[str, str]] = []
    for process in psutil.Process().children(recursive=True):
        with contextlib.suppress(psutil.Error, OSError):
            connections = sorted(process.net_connections("tcp"), key=lambda connection: connection.fd)
            ends += [(_text(each.laddr), _text(each.raddr)) for each in connections if each.raddr]
    own = set(ends)
    outside = dict.fromkeys((here, there) for here, there in ends if (there, here) not in own)
    return [f"{there} {here}" if reverse else f"{here} {there}" for here, there in outside]


def _text(address: tuple[str, int] | tuple[()]) -> str:
    return ":".join(map(str, address)).removeprefix("::ffff:")


def search_interval(running_for: float) -> float:
    """Ranks connect early; tasks that never do should not pay for the search."""
    return min(0.25 + running_for / 100, 30.0)
