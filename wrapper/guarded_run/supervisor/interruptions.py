"""What the signals that the guard receives mean for the run."""

import contextlib
import signal
import time
from collections.abc import Awaitable, Callable

import anyio

from guarded_run.causes import Cause
from guarded_run.process.signals import ENDING, Received, Signals
from guarded_run.schedulers.protocol import Interruption, Scheduler, SchedulerError

_INSISTING = 3  # key presses
_INSISTING_WITHIN = 5.0
_OUTLIVED = 30.0  # progress this long after Ctrl-C shows that the job has shrugged it off


class Interruptions:
    """Ctrl-C reaches the job by itself, and a debugger survives it. Any other signal ends the job."""

    def __init__(self, signals: Signals, scheduler: Scheduler) -> None:
        self._signals = signals
        self._scheduler = scheduler
        self._seen = 0
        self._typed_at: list[float] = []
        self._reason: Interruption | None = None
        self.signal: signal.Signals | None = None
        self.must_stop = anyio.Event()
        self.must_hurry = anyio.Event()
        self.at_prompt = False
        self.forward: Callable[[signal.Signals], Awaitable[None]] | None = None

    async def listen(self) -> None:
        while True:
            received = await self._signals.receive()
            if received.number in ENDING:
                self._seen += 1
                self._take(received)
            elif self.forward:
                await self.forward(received.number)

    def _take(self, received: Received) -> None:
        if self.must_stop.is_set():
            if received.number == signal.SIGINT:  # not TERM: Slurm may send that twice
                self.must_hurry.set()
        elif not received.typed:
            self.signal = received.number
            self.must_stop.set()
        elif not self.at_prompt:
            self.signal = received.number
            now = time.monotonic()
            self._typed_at = [*(at for at in self._typed_at if now - at < _INSISTING_WITHIN), now]
            if len(self._typed_at) >= _INSISTING or not self.forward:
                self.must_stop.set()

    def job_advanced(self) -> None:
        if (
            self._typed_at
            and not self.must_stop.is_set()
            and time.monotonic() - self._typed_at[-1] > _OUTLIVED
        ):
            self.signal, self._typed_at = None, []

    async def reason(self) -> Interruption | None:
        """None unless a signal asks for the end."""
        while self._seen < self._signals.endings:  # noqa: ASYNC110 - `listen` is a turn of the loop away
            await anyio.sleep(0.001)
        if self.signal and not self._reason:
            self._reason = Interruption(Cause.CANCELLED)
            if self.signal == signal.SIGTERM:
                with contextlib.suppress(SchedulerError):
                    self._reason = await anyio.to_thread.run_sync(self._scheduler.why_signalled)
        return self._reason
