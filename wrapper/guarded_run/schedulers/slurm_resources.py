"""Which nodes a Slurm job can do without, and how much more memory it can get, and still be run."""

import re
from collections.abc import Mapping, Sequence

from msgspec import Struct

from guarded_run.schedulers.hostlists import expand
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.scontrol import Record, mebibytes, number, show

_OUT_OF_SERVICE = re.compile(r"\bDOWN|DRAIN|FAIL|FUTURE|INVAL|MAINT|NOT_RESPONDING")  # not POWERED_DOWN


class Pool(Struct, frozen=True):
    """The partition of a job, and those of its nodes that the job is allowed on."""

    partition: Record
    nodes: dict[str, Record]


class Memory(Struct, frozen=True):
    field: str  # MinMemoryNode or MinMemoryCPU
    before: int  # MiB
    after: int
    per_node: int


def read_pool(environ: Mapping[str, str], job: Record) -> Pool:
    partitions = show(environ, "partition", job.get("Partition", "").partition(",")[0])
    if not partitions or "Nodes" not in partitions[0]:
        raise SchedulerError("Slurm does not show the job's partition")
    nodes = show(environ, "node", partitions[0]["Nodes"])
    if "Reservation" in job:
        reservations = show(environ, "reservation", job["Reservation"])
        reserved = {name for one in reservations for name in expand(one.get("Nodes", ""))}
        nodes = [node for node in nodes if node["NodeName"] in reserved]
    return Pool(partitions[0], {node["NodeName"]: node for node in nodes})


def out_of_service(node: Record) -> bool:
    return bool(_OUT_OF_SERVICE.search(node.get("State", "")))


def more_memory(job: Record, pool: Pool, cpus_per_node: int | None = None) -> Memory | str:
    """Twice as much, or why there is no more. Slurm accepts any amount, and then never runs the job."""
    if "MemPerTres" in job:
        return (
            "after a change of --mem-per-gpu the job's steps would keep the old amount; submit it with more"
        )
    field = "MinMemoryCPU" if "MinMemoryCPU" in job else "MinMemoryNode"
    before = mebibytes(job, field)
    # Only nodes like its present ones are sure to meet the job's other needs.
    sizes = [_memory_of(node) for node in _present_nodes(job, pool)]
    if not before or not sizes:
        return "the job already has all the memory of its nodes"
    cpus = cpus_per_node or -(-(number(job, "NumCPUs") or 1) // len(sizes))
    per_cpu_limit = number(pool.partition, "MaxMemPerCPU")
    limits = [*sizes, number(pool.partition, "MaxMemPerNode"), per_cpu_limit and per_cpu_limit * cpus]
    most = min(limit for limit in limits if limit is not None)
    units = cpus if field == "MinMemoryCPU" else 1
    after = min(2 * before, most // units)
    if after <= before:
        return f"the job already has the most memory that it can get on a node, {most}M"
    return Memory(field, before, after, after * units)


def excludable(job: Record, pool: Pool, wanted: Sequence[str], memory_per_node: int = 0) -> list[str]:
    """As many of `wanted`, from the first on, as leave the job enough working nodes."""
    present = _present_nodes(job, pool)
    excluded = set(expand(job.get("ExcNodeList", "")))
    required = set(expand(job.get("ReqNodeList", "")))
    kinds = {_kind(job, node) for node in present}
    least_cpus = min((number(node, "CPUTot") or 0 for node in present), default=0)
    least_memory = memory_per_node or _memory_needed(job, present)
    fitting = {
        name
        for name, node in pool.nodes.items()
        if name not in excluded
        and not out_of_service(node)
        and _kind(job, node) in kinds
        and (number(node, "CPUTot") or 0) >= min(least_cpus, number(job, "NumCPUs") or least_cpus)
        and _memory_of(node) >= least_memory
    }
    spare = len(fitting) - (number(job, "NumNodes") or len(present))
    chosen = []
    for name in dict.fromkeys(wanted):
        if name not in pool.nodes or name in excluded or name in required:
            continue
        # A node that is down now may be the one that the job is waiting for.
        if spare >= (name in fitting):
            spare -= name in fitting
            chosen.append(name)
    return chosen


def _present_nodes(job: Record, pool: Pool) -> list[Record]:
    return [pool.nodes[name] for name in expand(job.get("NodeList", "")) if name in pool.nodes]


def _memory_of(node: Record) -> int:
    return (number(node, "RealMemory") or 0) - (number(node, "MemSpecLimit") or 0)


def _memory_needed(job: Record, present: Sequence[Record]) -> int:
    smallest = min(map(_memory_of, present), default=0)
    per_cpu = (mebibytes(job, "MinMemoryCPU") or 0) * (number(job, "NumCPUs") or 1)
    return min(smallest, mebibytes(job, "MinMemoryNode") or per_cpu or smallest)


def _kind(job: Record, node: Record) -> tuple[str, str]:
    """Equal for nodes that the job's constraints cannot tell apart."""
    wants_devices = any(name.startswith("TresPer") for name in job)
    devices = re.sub(r"\(.*?\)", "", node.get("Gres", "")) if wants_devices else ""
    named = set(re.findall(r"[\w.-]+", job.get("Features", "")))
    return devices, ",".join(sorted(named.intersection(node.get("AvailableFeatures", "").split(","))))
