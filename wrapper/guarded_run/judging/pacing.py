"""When to look. A look costs CPU time, so pauses that the job makes all the time are not looked into."""

from collections import deque

FIRST_LOOK = 0.5  # seconds into a pause
SHORTEST_INTERVAL = 0.4
_FIRST_LOOK_IN_STARTUP = 5.0
_LONGEST_INTERVAL = 120.0
_SHARE_OF_A_CORE = 0.0005
_MEMORY = 600.0
_BACK_OFF = 0.5
_LOOKS_TO_SEE_WORK = 2


class Pacer:
    def __init__(self) -> None:
        self.cost = 0.03  # CPU seconds of the last look
        self.patience = _FIRST_LOOK_IN_STARTUP  # how long a pause must last to get a look
        self._habit = 0.0  # the longest pause that has come twice
        self._pauses: deque[tuple[float, float]] = deque(maxlen=200)  # when each ended, and its length

    def progressed(self, now: float, pause: float | None) -> None:
        """`pause` is None for start-up, which says nothing about the pauses to come."""
        if pause is not None and pause >= FIRST_LOOK:
            self._pauses.append((now, pause))
        while self._pauses and self._pauses[0][0] < now - _MEMORY:
            self._pauses.popleft()
        recurring = sorted((length for _, length in self._pauses), reverse=True)[1:]
        self.patience, self._habit = FIRST_LOOK, 0.0
        if recurring:
            self._habit = self._beyond(recurring[0])
            budget = (now - self._pauses[0][0]) * _SHARE_OF_A_CORE
            affordable = int(budget / (self.cost * _LOOKS_TO_SEE_WORK))
            if affordable < len(recurring):
                self.patience = self._beyond(recurring[affordable])

    def _beyond(self, pause: float) -> float:
        return min(1.25 * pause + 0.25, self._relaxed)

    @property
    def _relaxed(self) -> float:
        return min(self.cost / _SHARE_OF_A_CORE, _LONGEST_INTERVAL)

    def interval(self, unchanged_for: float) -> float:
        """The longer the job has been doing the same, the rarer the looks."""
        return max(min(unchanged_for * _BACK_OFF, self._relaxed), SHORTEST_INTERVAL)

    def interval_while_working(self, pause: float) -> float:
        return max(self.interval(pause), self._habit - pause)
