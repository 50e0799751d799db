"""The ranks of an attempt as a grid, coloured by what each was doing."""

from collections.abc import Sequence

from msgspec import Struct

from guarded_run.judging.findings import Group
from guarded_run.summary import Attempt

_MOST_CELLS = 1024  # beyond it, a cell stands for several ranks
_NUMBERED_UP_TO = 64
_GROUP_COLOURS = 4


class Cell(Struct, frozen=True):
    rank: int
    kind: str


class Grid(Struct, frozen=True):
    cells: list[Cell]
    ranks_per_cell: int
    size: int

    @property
    def is_numbered(self) -> bool:
        return self.size <= _NUMBERED_UP_TO

    @property
    def has_unknown(self) -> bool:
        return any(cell.kind == "unknown" for cell in self.cells)


def kinds(groups: Sequence[Group], culprit: int | None) -> list[str]:
    """Each group's colour. The largest gets the calmest."""
    by_size = sorted(range(len(groups)), key=lambda index: -groups[index].count)
    others = [index for index in by_size if groups[index].ranks != (culprit,)]
    colours = {index: f"group{min(place, _GROUP_COLOURS - 1)}" for place, index in enumerate(others)}
    return [colours.get(index, "culprit") for index in range(len(groups))]


def grid(attempt: Attempt, groups: Sequence[Group]) -> Grid | None:
    known = {
        rank: kind
        for group, kind in zip(groups, kinds(groups, attempt.rank), strict=True)
        for rank in group.ranks
    }
    if attempt.rank is not None:
        known[attempt.rank] = "culprit"
    size = max(attempt.world_size or 0, max(known, default=0) + 1)
    if not known or size < 2:
        return None
    per_cell = -(-size // _MOST_CELLS)
    shown = ["unknown"] * -(-size // per_cell)
    # The rarest kind in a cell shows.
    for rank, kind in sorted(known.items(), key=lambda item: (item[1] == "culprit", item[1])):
        if rank >= 0:
            shown[rank // per_cell] = kind
    return Grid([Cell(index * per_cell, kind) for index, kind in enumerate(shown)], per_cell, size)
