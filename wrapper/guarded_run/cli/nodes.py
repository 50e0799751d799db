"""`guarded-run nodes`: the remembered bad nodes."""

import argparse
import json
import os
import shutil
import time
from contextlib import suppress

import msgspec

from guarded_run.durations import format_duration
from guarded_run.errors import UsageError
from guarded_run.records.redaction import inert
from guarded_run.schedulers.bad_nodes import MOST_NODES, NODE_NAME, BadNodes, cluster_name, known_clusters
from guarded_run.schedulers.hostlists import expand
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.slurm_queue import SlurmQueue

EXAMPLES = """\
  guarded-run nodes
  sbatch --exclude="$(guarded-run nodes --exclude)" train.sbatch
  guarded-run nodes --add 'gpu[059,067]' --reason 'slow InfiniBand'
  guarded-run nodes --clear gpu059
  guarded-run nodes --clear"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--exclude", action="store_true", help="print a value for sbatch --exclude")
    action.add_argument("--clear", nargs="*", metavar="NODE", help="forget these nodes, or all of them")
    action.add_argument("--add", nargs="+", metavar="NODE", help="remember these nodes")
    action.add_argument("--json", action="store_true", help="print the list as JSON")
    parser.add_argument("--reason", metavar="TEXT", default="added by hand", help="goes with --add")
    parser.add_argument("--cluster", metavar="NAME", help="default: this one; the list shows them all")


def run(arguments: argparse.Namespace) -> int:
    if arguments.exclude:
        print(",".join(BadNodes(arguments.cluster or _this_cluster()).current()) if _in_use() else "")
    elif arguments.add:
        _add(arguments.cluster or _this_cluster(), _names(arguments.add), arguments.reason)
    elif arguments.clear is not None:
        _clear(arguments.cluster, _names(arguments.clear) if arguments.clear else None)
    else:
        _list([arguments.cluster] if arguments.cluster else _in_use(), as_json=arguments.json)
    return 0


def _in_use() -> list[str]:
    return [cluster for cluster in known_clusters() if BadNodes(cluster).current()]


def _this_cluster() -> str:
    """A login node has none of a job's variables."""
    if (name := cluster_name(os.environ)) != cluster_name({}):
        return name
    if shutil.which("scontrol"):
        with suppress(SchedulerError):
            return SlurmQueue(os.environ).cluster()
    clusters = _in_use()
    if len(clusters) > 1:
        raise UsageError(f"cannot tell which cluster this is; pass --cluster, one of: {', '.join(clusters)}")
    return clusters[0] if clusters else name


def _names(words: list[str]) -> list[str]:
    try:
        names = [name for word in words for name in expand(word)]
    except SchedulerError as error:
        raise UsageError(f"{error}; write names like gpu07 or gpu[01-04,07]") from None
    if len(names) > MOST_NODES:
        raise UsageError(f"{len(names)} nodes are too many; the list holds {MOST_NODES}")
    for name in names:
        if not NODE_NAME.fullmatch(name):
            raise UsageError(f"{name[:80]!r} is not a node's name; use letters, digits, '.', '_' and '-'")
    return names


def _add(cluster: str, names: list[str], reason: str) -> None:
    try:
        BadNodes(cluster).add(names, reason)
    except OSError as error:
        raise UsageError(f"cannot write {BadNodes(cluster).path}: {error.strerror}") from None
    print(f"Remembered on {cluster}: {', '.join(names)}")


def _clear(cluster: str | None, names: list[str] | None) -> None:
    if names is None and not _in_use():
        print("No bad nodes are remembered.")
        return
    bad = BadNodes(cluster or _this_cluster())
    listed = bad.current()
    if unknown := [name for name in names or () if name not in listed]:
        raise UsageError(f"{unknown[0]} is not in the list, which has: {', '.join(listed) or 'no nodes'}")
    gone = listed if names is None else names
    try:
        bad.forget(gone)
    except OSError as error:
        raise UsageError(f"cannot write {bad.path}: {error.strerror}") from None
    print(f"Forgotten: {', '.join(gone) or 'no nodes'}")


def _list(clusters: list[str], *, as_json: bool) -> None:
    found = [(cluster, node) for cluster in clusters for node in BadNodes(cluster).entries()]
    if as_json:
        nodes = [{"cluster": cluster, **msgspec.structs.asdict(node)} for cluster, node in found]
        print(json.dumps({"nodes": nodes}, indent=2))
        return
    if not found:
        print("No bad nodes are remembered.")
        return
    now = time.time()
    rows = [("CLUSTER", "NODE", "FAILURES", "LAST", "EXPIRES", "REASON")]
    for cluster, node in found:
        times = f"{format_duration(now - node.failed_at)} ago", f"in {format_duration(node.expires_at - now)}"
        rows.append((cluster, node.host, str(node.failures), *times, node.reason))
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for row in rows:
        print(inert("  ".join(map(str.ljust, row, widths)).rstrip()))
