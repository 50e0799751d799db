"""Wakes the event loop from a thread, without ever making that thread wait."""

import os

import anyio


class Bell:
    def __init__(self) -> None:
        self._fd = os.eventfd(0, os.EFD_NONBLOCK | os.EFD_CLOEXEC)

    def ring(self) -> None:
        os.eventfd_write(self._fd, 1)

    async def wait(self) -> None:
        """For one waiter at a time."""
        await anyio.wait_readable(self._fd)
        os.eventfd_read(self._fd)

    def __del__(self) -> None:
        os.close(self._fd)
