"""An attempt's clock."""

import time

_LONGEST_TICK = 1.75


class AttemptClock:
    """Seconds since the start, less the time in which the guard itself did not run, as after Ctrl-Z.

    It must be read at least once a second.
    """

    def __init__(self) -> None:
        self._read_at = time.monotonic()
        self._elapsed = 0.0

    def now(self) -> float:
        before, self._read_at = self._read_at, time.monotonic()
        if self._read_at - before < _LONGEST_TICK:
            self._elapsed += self._read_at - before
        return self._elapsed

    def epoch_of_zero(self) -> float:
        return time.time() - self.now()
