"""When to look. A look costs CPU time, so pauses that the job makes all the time are not looked into."""

import math
from collections import deque

FIRST_LOOK = 0.5  # seconds into a pause
SHORTEST_INTERVAL = 0.4
_FIRST_LOOK_IN_STARTUP = 5.0
_LONGEST_INTERVAL = 120.0
_SHARE_OF_A_CORE = 0.0005
_MEMORY = 600.0
_BACK_OFF = 0.5


class Pacer:
    def __init__(self) -> None:
        self.cost = 0.03  # CPU seconds of the last look
        self._pauses: deque[tuple[float, float]] = deque(maxlen=200)  # when each ended, and its length
        self._patience = _FIRST_LOOK_IN_STARTUP

    @property
    def patience(self) -> float:
        """How long a pause must last to get a look."""
        return self._patience

    def progressed(self, now: float, pause: float | None) -> None:
        """`pause` is None for start-up, which says nothing about the pauses to come."""
        if pause is not None and pause >= FIRST_LOOK:
            self._pauses.append((now, pause))
        while self._pauses and self._pauses[0][0] < now - _MEMORY:
            self._pauses.popleft()
        self._patience = FIRST_LOOK
        budget = (now - self._pauses[0][0]) * _SHARE_OF_A_CORE if self._pauses else 0.0
        # Afford the longest pauses first. One that has happened only once is no habit, and is free.
        for length in sorted((length for _, length in self._pauses), reverse=True)[1:]:
            budget -= self.cost * (2 + math.log(length / FIRST_LOOK, 1 + _BACK_OFF))
            if budget < 0:
                self._patience = max(min(1.25 * length + 0.25, self._relaxed), FIRST_LOOK)
                break

    @property
    def _relaxed(self) -> float:
        return min(self.cost / _SHARE_OF_A_CORE, _LONGEST_INTERVAL)

    def interval(self, unchanged_for: float) -> float:
        """The longer the job has been doing the same, the rarer the looks."""
        return max(min(unchanged_for * _BACK_OFF, self._relaxed), SHORTEST_INTERVAL)
