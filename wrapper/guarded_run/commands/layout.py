"""How many ranks a job starts where, how many its program asks for, and how many GPUs there are."""

import re
from collections import Counter
from collections.abc import Mapping

from msgspec import Struct

from guarded_run.commands.command import Files, Job
from guarded_run.commands.options import Call, Option
from guarded_run.commands.words import UNKNOWN, number

PER_NODE_MAPPING = r"(?i)ppr:(\d+):node"
_DEVICES = ("devices", "trainer.devices", "fabric.devices")
_PER_NODE = ("gpus-per-node", "num-gpus-per-node", "n-gpus-per-node", "ngpus-per-node", "nproc-per-node")
_GPUS = ("num-gpus", "gpus", "n-gpus", "ngpus", "trainer.gpus")  # in all or on a node, as the author liked
_NODES = ("num-nodes", "trainer.num-nodes", "fabric.num-nodes", "nnodes", "nodes", "n-nodes")


class Ranks(Struct, frozen=True):
    per_node: int | None = None
    nodes: int | None = None
    total: int | None = None

    def completed(self) -> "Ranks":
        per_node, nodes, total = self.per_node, self.nodes, self.total
        if total and nodes and not per_node:
            per_node = -(-total // nodes)
        if total and per_node and not nodes:
            nodes = -(-total // per_node)
        return Ranks(per_node, nodes, total or (per_node * nodes if per_node and nodes else None))


class Declared(Struct, frozen=True):
    """The layout in the program's own options."""

    per_node: int
    nodes: int | None
    written: str
    certain: bool  # the option has one meaning wherever it is used


def allocated(variables: Mapping[str, str], files: Files) -> Ranks:
    """The scheduler's task slots. `check` makes up these variables from a script's directives."""
    if "PBS_NODEFILE" in variables and (hosts := _host_file(files.text(variables["PBS_NODEFILE"]))):
        return hosts
    per_node = variables.get("SLURM_NTASKS_PER_NODE") or variables.get("PBS_NUM_PPN")
    nodes = variables.get("SLURM_JOB_NUM_NODES") or variables.get("PBS_NUM_NODES")
    return Ranks(number(per_node), number(nodes), number(variables.get("SLURM_NTASKS"))).completed()


def is_scheduled(variables: Mapping[str, str]) -> bool:
    return any(name in variables for name in ("SLURM_JOB_ID", "PBS_JOBID", "LSB_JOBID", "PE_HOSTFILE"))


def ranks_of(job: Job, launcher: Call, files: Files) -> Ranks:
    """What one launcher of the job starts."""
    if launcher.partial:
        return Ranks()
    if launcher.name == "torchrun":
        per_node, nodes = (torchrun_value(job, launcher, name) for name in ("nproc-per-node", "nnodes"))
        smallest, _, largest = (nodes or "1").partition(":")
        return Ranks(
            number(per_node or "1"), number(smallest) if largest in ("", smallest) else None
        ).completed()
    if launcher.name == "accelerate":
        return _accelerate(job, launcher, files).completed()
    if launcher.name == "deepspeed":
        return _deepspeed(launcher).completed()
    if launcher.name == "srun":
        return _srun(launcher, allocated(job.context.variables, files)).completed()
    return _mpi(job, launcher, files).completed()


def job_ranks(job: Job, files: Files) -> Ranks:
    return ranks_of(job, job.launcher, files) if job.launcher else Ranks()


def torchrun_value(job: Job, launcher: Call, name: str) -> str | None:
    """torchrun takes each option from a PET_ variable too."""
    return launcher.value(name) or job.context.variables.get(f"PET_{name.upper().replace('-', '_')}")


def node_rank(job: Job, launcher: Call) -> int | None:
    if launcher.name == "torchrun":
        is_static = torchrun_value(job, launcher, "rdzv-backend") in (None, "static")
        return number(torchrun_value(job, launcher, "node-rank")) if is_static else None
    return launcher.count("machine-rank", "node-rank")


def declared(job: Job) -> Declared | None:
    program = job.program
    nodes = program.find(*_NODES)
    option = program.find(*_DEVICES) or program.find(*_PER_NODE)
    certain = option is not None
    if option is None and (nodes is None or nodes.value == "1"):
        option = program.find(*_GPUS)
    if option is None or not (count := _device_count(option.value or "")):
        return None
    written = " ".join(part.written(part.value) for part in (option, nodes) if part)
    return Declared(count, number(nodes.value) if nodes else None, written, certain)


def visible_gpus(variables: Mapping[str, str]) -> int | None:
    """None where they are not listed, and for a run on the CPU."""
    listed = variables.get("CUDA_VISIBLE_DEVICES") or variables.get("HIP_VISIBLE_DEVICES") or ""
    items = [item for item in listed.split(",") if item.strip()]
    is_list = all(re.fullmatch(r" ?(?:\d+|(?:GPU|MIG)-[\w/-]+) ?", item) for item in items)
    return len(items) if items and is_list else None


def requested_gpus(options: Call, ranks: Ranks) -> int | None:
    """On each node, by the options of srun or sbatch."""
    gres = re.search(r"(?:^|[,/])gpu(?::[A-Za-z][^:,]*)?(?::(\d{1,4}))?(?:,|$)", options.value("gres") or "")
    if gres:
        return int(gres[1] or 1)
    per_node, per_task, total = (
        number((options.value(name) or "").rpartition(":")[2])
        for name in ("gpus-per-node", "gpus-per-task", "gpus")
    )
    if per_task and ranks.per_node:
        return per_node or per_task * ranks.per_node
    return per_node or (total if ranks.nodes == 1 else None)


def slurm_ranks(options: Call) -> Ranks:
    return Ranks(options.count("ntasks-per-node"), options.count("nodes"), options.count("ntasks"))


def mapping(launcher: Call) -> Option | None:
    """The option of an MPI launcher that says how many ranks a node gets."""
    option = launcher.find("map-by")
    is_per_node = option and re.match(PER_NODE_MAPPING, option.value or "")
    return launcher.find("npernode", "ppn") or (option if is_per_node else None)


def leaves_count_open(job: Job, launcher: Call, files: Files) -> bool:
    """Whether an MPI launcher was told nothing of how many ranks to start."""
    told = launcher.find("np", "npernode", "ppn", "npersocket", "pernode", "ppr", "rankfile", "app")
    told = told or launcher.find("map-by", "host", "hostfile", "configfile")
    slots = allocated(job.context.variables, files)
    return launcher.name in ("openmpi", "mpich") and not (told or launcher.partial or slots.per_node)


def _device_count(value: str) -> int | None:
    if re.fullmatch(r"\[\d+\]|\[?\d+(?:, ?\d*)+\]?", value):
        return len(re.findall(r"\d+", value))
    return number(value)


def _accelerate(job: Job, launcher: Call, files: Files) -> Ranks:
    from guarded_run.commands.configs import read_config

    path = job.path(launcher.value("config-file") or UNKNOWN)
    config = read_config(path, files) or {}
    total, nodes = (launcher.value(name) or config.get(name) for name in ("num-processes", "num-machines"))
    nested = len(job.launchers) > 1
    return Ranks(
        None, number(nodes or (None if nested or launcher.find("config-file") else "1")), number(total)
    )


def _deepspeed(launcher: Call) -> Ranks:
    if included := launcher.value("include"):
        hosts = included.split("@")
        return Ranks(
            _device_count(f"[{hosts[0].partition(':')[2]}]"), None if UNKNOWN in included else len(hosts)
        )
    nodes = launcher.value("num-nodes") or (None if launcher.find("hostfile") else "1")
    return Ranks(launcher.count("num-gpus"), number(nodes))


def _srun(launcher: Call, slots: Ranks) -> Ranks:
    asked = slurm_ranks(launcher)
    nodes = asked.nodes if launcher.find("nodes") else slots.nodes
    if launcher.find("ntasks"):
        fits = asked.total and nodes and not launcher.find("ntasks-per-node")
        return Ranks(asked.per_node, min(nodes or 0, asked.total or 0) if fits else asked.nodes, asked.total)
    if launcher.find("ntasks-per-node"):
        return Ranks(asked.per_node, nodes)
    return Ranks(slots.per_node, nodes)


def _mpi(job: Job, launcher: Call, files: Files) -> Ranks:
    variables = job.context.variables
    if launcher.find("hostfile"):
        path = job.path(launcher.value("hostfile") or UNKNOWN)
        slots = _host_file(files.text(path) if path else None) or Ranks()
    elif launcher.find("host"):
        slots = _host_file((launcher.value("host") or "").replace(",", "\n")) or Ranks()
    else:
        slots = allocated(variables, files) if is_scheduled(variables) else Ranks(nodes=1)
    total = launcher.count("np")
    if option := mapping(launcher):
        per_node = number(re.sub(PER_NODE_MAPPING + ".*", r"\1", option.value or ""))
        return Ranks(per_node, None if launcher.find("np") else slots.nodes, total)
    if launcher.find("pernode"):
        return Ranks(1, slots.nodes)
    if launcher.find("np", "map-by", "npersocket", "ppr", "rankfile", "app"):
        return Ranks(None, slots.nodes, total)
    return slots


def _host_file(text: str | None) -> Ranks | None:
    """Lines of `host`, `host:4` or `host slots=4`."""
    if not text or UNKNOWN in text:
        return None
    slots: Counter[str] = Counter()
    for host, count in re.findall(r"(?m)^[ \t]*([\w.-]+)(?:(?::|[ \t]+slots=)(\d{1,6}))?", text):
        slots[host] += int(count or 1)
    most = max(slots.values(), default=0)
    # A host that is listed once with no count gets one rank or one for each core, by the MPI's version.
    return Ranks(most if most > 1 else None, len(slots)) if slots else None
