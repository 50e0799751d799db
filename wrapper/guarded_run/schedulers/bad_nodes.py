"""Nodes that failed this user's jobs, remembered for a while so that the next requeue avoids them."""

import fcntl
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress

import msgspec

from guarded_run.locations import user_state_dir
from guarded_run.records.files import open_for_append, replace_file
from guarded_run.records.redaction import Redactor

FORMAT = 1
REMEMBERED_FOR = 86400.0  # doubles with each further failure
LONGEST = 14 * 86400.0
MOST_NODES = 1000
NODE_NAME = re.compile(r"[A-Za-z0-9][A-Za-z0-9._-]{0,252}")

_FOLDER = "bad-nodes"
_LARGEST_FILE = 4 << 20
_LOCK_WAIT = 5.0


class BadNode(msgspec.Struct, frozen=True, kw_only=True):
    """One line of the list. Times are seconds since the epoch."""

    format: int = FORMAT
    host: str
    reason: str
    failed_at: float
    expires_at: float
    failures: int = 1


class _Versioned(msgspec.Struct):
    format: int


def cluster_name(environ: Mapping[str, str]) -> str:
    """One home folder often serves several clusters, whose nodes may have the same names."""
    if name := environ.get("SLURM_CLUSTER_NAME"):
        return name
    if "PBS_JOBID" in environ:
        return environ["PBS_JOBID"].partition(".")[2] or "pbs"
    return "htcondor" if "_CONDOR_JOB_AD" in environ else "default"


def known_clusters() -> list[str]:
    return sorted(path.stem for path in (user_state_dir() / _FOLDER).glob("*.jsonl"))


class BadNodes:
    """A line for each node, so damage costs only the lines that it touches."""

    def __init__(self, cluster: str) -> None:
        self.path = user_state_dir() / _FOLDER / f"{re.sub(r'[^A-Za-z0-9._-]', '_', cluster)[:100]}.jsonl"

    def entries(self) -> list[BadNode]:
        """The newest failure first."""
        try:
            return self._read()[0]
        except OSError:
            return []

    def current(self) -> list[str]:
        return [node.host for node in self.entries()]

    def remember(self, host: str, reason: str) -> None:
        """Never raises: a read-only home folder must not cost the requeue."""
        if NODE_NAME.fullmatch(host):
            with suppress(OSError):
                self.add([host], reason)

    def add(self, hosts: Iterable[str], reason: str) -> None:
        said = " ".join(Redactor([], os.environ).text(reason).split())[:200]
        now = time.time()

        def with_hosts(nodes: list[BadNode]) -> list[BadNode]:
            earlier = {node.host: node for node in nodes}
            added = []
            for host in dict.fromkeys(hosts):
                count = earlier.pop(host).failures + 1 if host in earlier else 1
                expiry = now + min(REMEMBERED_FOR * 2 ** min(count - 1, 10), LONGEST)
                added.append(
                    BadNode(host=host, reason=said, failed_at=now, expires_at=expiry, failures=count)
                )
            return [*added, *earlier.values()]

        self._change(with_hosts)

    def forget(self, hosts: Iterable[str]) -> None:
        gone = set(hosts)
        self._change(lambda nodes: [node for node in nodes if node.host not in gone])

    def _change(self, change: Callable[[list[BadNode]], list[BadNode]]) -> None:
        self.path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with self._locked():
            nodes, newer = self._read()
            lines = [*map(msgspec.json.encode, change(nodes)[:MOST_NODES]), *newer]
            replace_file(self.path, b"".join(line + b"\n" for line in lines))

    def _read(self) -> tuple[list[BadNode], list[bytes]]:
        """The nodes, and the lines of a newer format, which are kept for the version that wrote them."""
        try:
            with self.path.open(encoding="utf-8-sig", errors="replace") as file:
                lines = file.read(_LARGEST_FILE).split("\n")
        except FileNotFoundError:
            lines = []
        now = time.time()
        nodes, newer = [], []
        for line in lines:
            with suppress(msgspec.DecodeError, RecursionError):
                if msgspec.json.decode(line, type=_Versioned).format > FORMAT:
                    newer.append(line.encode())
                    continue
                node = msgspec.json.decode(line, type=BadNode)
                if NODE_NAME.fullmatch(node.host) and node.failures > 0 and node.expires_at > now:
                    nodes.append(node)
        return sorted(nodes, key=lambda node: -node.failed_at), newer

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Goes on unlocked where the file system has no locks, or a frozen job holds this one."""
        with open(open_for_append(self.path.with_suffix(".lock")), "ab") as lock:
            give_up = time.monotonic() + _LOCK_WAIT
            while time.monotonic() < give_up:
                try:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                except BlockingIOError:
                    time.sleep(0.02)
                    continue
                except OSError:
                    pass
                break
            yield
