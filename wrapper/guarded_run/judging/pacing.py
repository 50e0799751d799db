"""When to look. A look costs CPU time, so pauses that the job makes all the time are not looked into."""

from collections import deque

FIRST_LOOK = 0.5  # seconds into a pause
SHORTEST_INTERVAL = 0.4
_FIRST_LOOK_IN_STARTUP = 5.0
_LONGEST_INTERVAL = 120.0
_SHARE_OF_A_CORE = 0.001
_MEMORY = 600.0
_LOOKS_A_PAUSE = 3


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
        if self._pauses:
            budget = (now - self._pauses[0][0]) * _SHARE_OF_A_CORE
            affordable = 1 + int(budget / (self.cost * _LOOKS_A_PAUSE))
            lengths = sorted((length for _, length in self._pauses), reverse=True)
            if affordable < len(lengths):
                self._patience = max(min(1.25 * lengths[affordable] + 0.25, self._relaxed), FIRST_LOOK)

    @property
    def _relaxed(self) -> float:
        return min(self.cost / _SHARE_OF_A_CORE, _LONGEST_INTERVAL)

    def interval(self, unchanged_for: float) -> float:
        """The longer the job has been doing the same, the rarer the looks."""
        return max(min(unchanged_for / 2, self._relaxed), SHORTEST_INTERVAL)
