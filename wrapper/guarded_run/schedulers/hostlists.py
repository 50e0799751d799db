"""Slurm's way to write many node names: `gpu[01-03,07],login`."""

import itertools
import math
import re

from guarded_run.schedulers.protocol import SchedulerError

MOST_NODES = 200_000

_GROUP = re.compile(r"(?:[^,\[\]]|\[[0-9,-]+\])+")
_RANGE = re.compile(r"([0-9]{1,18})(?:-([0-9]{1,18}))?")


def expand(hostlist: str) -> list[str]:
    if hostlist in ("", "(null)"):
        return []
    groups = _GROUP.findall(hostlist)
    if ",".join(groups) != hostlist:
        raise SchedulerError(f"{hostlist[:80]!r} is not a list of nodes")
    names: list[str] = []
    for group in groups:
        pieces = re.split(r"[\[\]]", group)  # the odd ones stood in brackets
        choices = [_numbers(piece) if index % 2 else [piece] for index, piece in enumerate(pieces)]
        _check_size(len(names) + math.prod(map(len, choices)))
        names += map("".join, itertools.product(*choices))
    return names


def _numbers(ranges: str) -> list[str]:
    numbers: list[str] = []
    for text in ranges.split(","):
        match = _RANGE.fullmatch(text)
        if not match:
            raise SchedulerError(f"{text[:80]!r} is not a range of nodes")
        first, last = match[1], match[2] or match[1]
        _check_size(len(numbers) + int(last) - int(first) + 1)
        numbers += (str(number).zfill(len(first)) for number in range(int(first), int(last) + 1))
    return numbers


def _check_size(count: int) -> None:
    if count > MOST_NODES:
        raise SchedulerError(f"a list of nodes has more than {MOST_NODES} names")
