"""The signals that the guard receives."""

import signal
import threading
from collections import deque
from typing import NamedTuple

from guarded_run.process.bell import Bell

ENDING = frozenset({signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT})
_WATCHED = ENDING | {signal.SIGUSR1, signal.SIGUSR2}
_SI_KERNEL = 0x80


class Received(NamedTuple):
    number: signal.Signals
    typed: bool = False  # Ctrl-C or Ctrl-\, which the terminal sends to the job as well


class Signals:
    """Create it before any other thread. The signals stay blocked, also in helper processes.

    A handler would not do: only `sigwaitinfo` tells a key press from `kill`.
    """

    def __init__(self) -> None:
        # What `nohup` or a background shell ignores stays ignored, here and in the job.
        self._watched = {number for number in _WATCHED if signal.getsignal(number) != signal.SIG_IGN}
        self._watched.add(signal.SIGTERM)
        self._queue: deque[Received] = deque()
        self._bell = Bell()
        self.endings = 0  # how many have come that ask for the end; known at once, also to a busy loop
        signal.pthread_sigmask(signal.SIG_BLOCK, self._watched)
        threading.Thread(target=self._listen, name="signals", daemon=True).start()

    def _listen(self) -> None:
        while True:
            info = signal.sigwaitinfo(self._watched)
            number = signal.Signals(info.si_signo)
            self.deliver(Received(number, info.si_code == _SI_KERNEL and number != signal.SIGHUP))

    def deliver(self, received: Received) -> None:
        self.endings += received.number in ENDING
        self._queue.append(received)
        self._bell.ring()

    async def receive(self) -> Received:
        while not self._queue:
            await self._bell.wait()
        return self._queue.popleft()
