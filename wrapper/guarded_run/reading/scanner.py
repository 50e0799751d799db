"""Finds the few lines of a block that matter, in little more than one pass."""

from collections.abc import Container, Iterator

from guarded_run.reading.rules import Hit, Mark, Rulebook

_WINDOWS = (16 << 10, 1 << 10, 0)  # where one has a match, the next size looks closer; 0 is a line


class Scan:
    """`block` is whole lines. Marks of a `skipped` kind, and facts that are `known`, are passed over."""

    def __init__(
        self, rulebook: Rulebook, block: bytes, skipped: Container[str], known: Container[str]
    ) -> None:
        self._rulebook, self._block, self._skipped, self._known = rulebook, block, skipped, known
        self.has_counters = bool(rulebook.progress)  # so far

    def lines(self) -> Iterator[tuple[int, int, list[Hit]]]:
        """The start, the end (after its line feed) and the hits of each line that has any."""
        return self._within(0, len(self._block), 0)

    def _within(self, start: int, end: int, depth: int) -> Iterator[tuple[int, int, list[Hit]]]:
        block, size = self._block, _WINDOWS[depth]
        while start < end:
            stop = block.find(b"\n", start + size, end) + 1 or end
            hits = self._rulebook.matching(block[start:stop])
            if hits and (hits := [hit for hit in hits if self._is_wanted(hit)]):
                if block.find(b"\n", start, stop) == stop - 1:
                    yield start, stop, hits
                else:
                    yield from self._within(start, stop, depth + 1)
            start = stop

    def _is_wanted(self, hit: Hit) -> bool:
        entry = hit.entry
        if not isinstance(entry, Mark):
            return True
        if entry.kind in self._skipped:
            self.has_counters |= entry.kind == "counter"
            return False
        return entry.kind != "fact" or entry.name not in self._known
