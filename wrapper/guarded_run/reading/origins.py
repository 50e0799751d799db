"""Who printed a line: the prefixes of launchers and libraries."""

import re
from collections.abc import Hashable
from functools import cache, lru_cache
from typing import NamedTuple

from msgspec import Struct


class Origin(Struct, frozen=True):
    """What is known of a whole source."""

    rank: int | None = None
    local_rank: int | None = None
    host: str | None = None
    node: int | None = None


class Layout(Struct, frozen=True):
    """What the command declares. `launcher` is the innermost one."""

    launcher: str | None = None
    ranks_per_node: int | None = None
    nodes: int | None = None
    node_rank: int | None = None
    gpus_per_node: int | None = None

    @property
    def starts_local_ranks(self) -> bool:
        """Then a task of srun or mpirun is a node's launcher, not a rank."""
        return self.launcher in ("torchrun", "accelerate", "deepspeed")


class Speaker(NamedTuple):
    rank: int | None = None
    local_rank: int | None = None
    task: int | None = None  # of srun or mpirun
    host: str | None = None
    process: str | None = None  # tells Ray's workers apart


NOBODY = Speaker()

_HOST = rb"[a-z][a-z.-]{0,40}+\d[a-z\d.-]{0,60}+"  # with a digit, unlike most words before a colon
_PIECES = (
    # PyTorch
    rb" ?\[rank(?P<rank>\d{1,7})\]: ?",
    # Open MPI --tag-output, and SageMaker's form of it
    rb"\[[\w@.-]{1,80},(?:mpirank:)?(?P<tagged>\d{1,7})(?:,(?P<tagged_host>[\w.-]{1,80}))?\]<std\w{3,4}>:",
    # MPICH -l, Horovod
    rb"\[(?P<bracketed>\d{1,7})\](?:<std\w{3}>:| )",
    # torchrun --tee
    rb"\[[A-Za-z_]{1,20}(?P<local_rank>\d{1,3})\]:",
    # srun --label, Cray's mpiexec --label
    rb"(?:(?P<labelled_host>" + _HOST + rb") )? {0,5}(?P<label>\d{1,6}):(?: |$)",
    # Ray, SkyPilot
    rb"\([\w.,:=<> -]{0,80}?pid=(?P<process>\d{1,9})(?:, ip=(?P<ip>[\w.:]{1,45}))?\) ?",
    # DeepSpeed's pdsh
    rb"(?P<pdsh>(?:\d{1,3}\.){3}\d{1,3}|localhost|(?!python|h\dpy|urllib|boto)" + _HOST + rb"):(?: |$)",
    # A log collector's time, and a byte order mark
    rb"\[?\d{4}-\d\d-\d\d[T ]\d\d:\d\d:\d\d[\d.,:+Z-]{0,16}\]?:?[ \t]",
    rb"[A-Z][a-z]{2} [A-Z][a-z]{2} [ \d]\d [\d:]{8} \d{4}(?=\[)",
    rb"\xef\xbb\xbf",
)
_IN_MESSAGE = (
    rb"\[(?:(?P<host>[A-Za-z][\w.-]{0,80}+):\d{2,8}(?: ?:\d+(?::\d+)?)?\] "  # Open MPI, UCX
    rb"|rank(?P<glued>\d{1,7})\]:|(?i:rank):? (?P<rank>\d{1,7})\])"
)
_NCCL_HOST = rb"([\w.-]{1,80}+):\d{1,8}:\d{1,8} \[\d+\] "


@cache
def _prefix() -> re.Pattern[bytes]:
    return re.compile(b"(?:" + b"|".join(_PIECES) + b"){0,5}")


def _number(digits: bytes | None) -> int | None:
    return None if digits is None else int(digits)


@lru_cache(maxsize=20_000)
def _speaker(prefix: bytes) -> Speaker:
    found = _prefix().match(prefix)
    assert found is not None
    host = found["tagged_host"] or found["labelled_host"] or found["ip"] or found["pdsh"]
    return Speaker(
        _number(found["rank"]),
        _number(found["local_rank"]),
        _number(found["tagged"] or found["bracketed"] or found["label"]),
        host.decode() if host and host != b"localhost" else None,
        found["process"].decode() if found["process"] else None,
    )


def split_prefix(line: bytes) -> tuple[Speaker, bytes]:
    found = _prefix().match(line)
    if not found or not (end := found.end()):
        return NOBODY, line
    return _speaker(line[:end]), line[end:]


def without_glued_text(line: bytes) -> bytes:
    """A bar leaves its line open, so the next message starts behind it."""
    if b"%|" in line and (bars := list(re.finditer(rb"\| +[\d./kMG]+ \[\d[\d:]+<[^\]]{0,600}\]", line))):
        start = bars[-1].end()
    elif (start := line.rfind(b"[rank", 0, max(0, line.find(b"]: Traceback (most")))) <= 0:
        return line
    speaker, message = split_prefix(line)
    if start <= len(line) - len(message) or not line[start:].strip():
        return line
    return (line[: len(line) - len(message)] if speaker != NOBODY else b"") + line[start:].lstrip()


def complete(speaker: Speaker, message: bytes, origin: Origin) -> Speaker:
    """Adds what the message itself and its source tell."""
    rank, local_rank, task, host, process = speaker
    if not host and (found := re.match(_NCCL_HOST, message)):
        host = found[1].decode()
    if found := re.search(_IN_MESSAGE, message[:400]):
        host = host or (found["host"].decode() if found["host"] else None)
        # In ProcessGroupNCCL's messages "[Rank 3]" counts within one group.
        if rank is None and (found["glued"] or not re.search(rb"NCCL|PG |[Ww]atchdog", message)):
            rank = _number(found["glued"] or found["rank"])
    return Speaker(
        origin.rank if rank is None else rank,
        origin.local_rank if local_rank is None else local_rank,
        origin.node if task is None else task,
        host or origin.host,
        process,
    )


def global_rank(speaker: Speaker, layout: Layout) -> int | None:
    if speaker.rank is not None:
        return speaker.rank
    if speaker.local_rank is None:
        return None if layout.starts_local_ranks else speaker.task
    node = layout.node_rank if speaker.task is None else speaker.task
    if node == 0 or (node is None and (layout.nodes or 1) == 1):
        return speaker.local_rank
    if node is None or layout.ranks_per_node is None:
        return None
    return node * layout.ranks_per_node + speaker.local_rank


class RankSplitter:
    """Sorts the lines of a shared stream by global rank."""

    _LONGEST_PREFIX = 200

    def __init__(self, layout: Layout) -> None:
        self._layout = layout
        # Elsewhere "3: " and "[3] " are as likely to be the program's own text.
        self._bare_labels = layout.launcher in ("srun", "mpich")
        self._unfinished: dict[Hashable, tuple[int | None, bytes]] = {}  # its rank, or else its start

    def split(self, source: Hashable, data: bytes) -> dict[int, bytes]:
        rank, held = self._unfinished.pop(source, (None, b""))
        parts: dict[int, list[bytes]] = {}
        if rank is not None:
            head, newline, data = data.partition(b"\n")
            parts[rank] = [head + newline]
            if not newline:
                self._unfinished[source] = (rank, b"")
        data = held + data
        tail = data.rfind(b"\n") + 1
        if self._may_have_prefixes(data):
            lines = data[:tail].split(b"\n")
            if not self._bare_labels:
                lines = [line for line in lines if line.find(b"]:") >= 0 or line.find(b">:") >= 0]
            for line in lines:
                if (rank := self._rank_of(line)) is not None:
                    parts.setdefault(rank, []).append(line + b"\n")
        if rest := data[tail:]:
            # A prefix may go on in the next chunk, so a short line waits.
            rank = self._rank_of(rest) if len(rest) >= self._LONGEST_PREFIX else None
            if rank is not None:
                parts.setdefault(rank, []).append(rest)
            undecided = rest if len(rest) < self._LONGEST_PREFIX else b"-"
            self._unfinished[source] = (rank, undecided if rank is None else b"")
        return {rank: b"".join(lines) for rank, lines in parts.items()}

    def _may_have_prefixes(self, data: bytes) -> bool:
        if self._bare_labels and re.search(rb"(?m)^(?: *\d+: |\[\d+\] )", data[:2000]):
            return True
        return (b"]" in data and b"]:" in data) or (b">" in data and b">:" in data)

    def _rank_of(self, line: bytes) -> int | None:
        speaker, message = split_prefix(line)
        is_bare = speaker.rank is None and speaker.local_rank is None
        if is_bare and not self._bare_labels and b"]<std" not in line[: len(line) - len(message)]:
            return None
        return global_rank(speaker, self._layout)
