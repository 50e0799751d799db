"""Groups equal stacks, so that the odd one stands out."""

from collections import defaultdict
from collections.abc import Iterable

from guarded_run.judging.findings import Group
from guarded_run.judging.samples import RankSample, Sample, Wait

DOING: dict[Wait, str] = {
    "running": "running",
    "collective": "waiting in a collective",
    "backward": "waiting in the backward pass",
    "lock": "waiting for a lock",
    "native-lock": "waiting in native code",
    "pipe": "waiting for a pipe or queue",
    "sleep": "sleeping",
    "file": "waiting for a file",
    "socket": "waiting for a socket",
    "child": "waiting for a child process",
    "event-loop": "waiting in an event loop",
    "output": "blocked on its output",
    "exiting": "exiting",
    "stopped": "stopped",
    "debugger": "at a prompt or under a debugger",
    "unknown": "waiting",
}


def describe(rank: RankSample) -> str:
    spinning = rank.wait == "running" and rank.loop == "waiting"
    doing = "spinning in a loop that only waits" if spinning else DOING[rank.wait]
    if rank.line:
        return f"{doing} at {rank.line}"
    return f"{doing} ({rank.unseen})" if rank.unseen else doing


def equal_stacks(ranks: Iterable[RankSample]) -> list[list[RankSample]]:
    """The smallest group comes first."""
    groups = defaultdict(list)
    for rank in ranks:
        groups[rank.frames, describe(rank)].append(rank)
    return sorted(
        groups.values(), key=lambda group: (len(group), group[0].wait in ("collective", "backward"))
    )


def group_stacks(sample: Sample) -> tuple[Group, ...]:
    """Frames are in the order of a traceback: the innermost is last."""
    return tuple(
        Group(
            count=len(group),
            ranks=tuple(sorted(rank.rank for rank in group if rank.rank is not None)),
            headline=describe(group[0]),
            lines=group[0].frames[::-1],
        )
        for group in equal_stacks(rank for _, rank in sample.ranks())
    )
