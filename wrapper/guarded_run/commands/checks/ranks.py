"""Layouts that do not fit the GPUs, the allocation or the program's own options."""

from collections.abc import Iterator
from math import prod

from guarded_run.commands.checks.findings import Finding, Machine, Severity, finding
from guarded_run.commands.command import Job
from guarded_run.commands.draft import layout_options
from guarded_run.commands.layout import (
    Ranks,
    allocated,
    declared,
    job_ranks,
    leaves_count_open,
    node_rank,
    ranks_of,
    requested_gpus,
    visible_gpus,
)
from guarded_run.commands.options import Call
from guarded_run.commands.tools import SPAWNERS
from guarded_run.commands.words import number

_PARALLEL = ("tensor-model-parallel-size", "pipeline-model-parallel-size", "context-parallel-size", "sp-size")


def check_ranks(job: Job, machine: Machine) -> Iterator[Finding]:
    ranks, launcher = job_ranks(job, machine.files), job.launcher
    # A branch that was not taken, or an option that we cannot see, may make it right.
    severity: Severity = "warning" if job.context.conditional or job.program.partial else "error"
    yield from _against_gpus(job, ranks, machine, severity)
    if launcher is None:
        return
    yield from _against_program(job, launcher, ranks, machine, severity)
    if launcher.name in SPAWNERS and len(job.launchers) > 1:
        yield from _nested(job, launcher, ranks, machine, severity)
    parallel = prod(job.program.count(name) or 1 for name in _PARALLEL)
    if ranks.total and ranks.total % parallel:
        message = (
            f"the program splits its model over {parallel} ranks, but {_name(launcher)} starts {ranks.total}"
        )
        yield finding("warning", "layout", message, launcher.words[0])


def _name(launcher: Call) -> str:
    return (
        launcher.words[0].text.rpartition("/")[2] if launcher.name in ("openmpi", "mpich") else launcher.name
    )


def _gpus(job: Job, machine: Machine) -> tuple[int | None, str, bool]:
    """How many a node has for the job, who says so, and whether that holds wherever the job runs."""
    variables, srun = job.context.variables, job.wrapper("srun")
    is_set_here = any(f"{kind}_VISIBLE_DEVICES" in job.context.assigned for kind in ("CUDA", "HIP"))
    if visible_gpus(variables) and is_set_here:
        return visible_gpus(variables), "CUDA_VISIBLE_DEVICES lists", True
    if srun and (requested := requested_gpus(srun, ranks_of(job, srun, machine.files))):
        return requested, "srun asks for", True
    if requested := machine.requested_gpus or number(variables.get("SLURM_GPUS_ON_NODE")):
        return requested, "the allocation has", True
    is_elsewhere = srun or any(call.find("host", "hostfile") for call in job.launchers)
    if machine.submitted or is_elsewhere or (is_set_here and not visible_gpus(variables)):
        return None, "", False
    if "CUDA_VISIBLE_DEVICES" in variables:
        return visible_gpus(variables), "CUDA_VISIBLE_DEVICES lists", True
    return machine.gpus(), "this machine has", machine.runs_here


def _against_gpus(job: Job, ranks: Ranks, machine: Machine, severity: Severity) -> Iterator[Finding]:
    launcher, own = job.launcher, declared(job)
    wanted = ranks.per_node if launcher else own.per_node if own and own.certain else None
    on_cpu = any(call.find("cpu", "use-cpu") for call in (*job.launchers, job.program))
    if (
        not wanted
        or wanted < 2
        or on_cpu
        or job.program.value("accelerator", "trainer.accelerator", "device") == "cpu"
    ):
        return
    gpus, source, is_sure = _gpus(job, machine)
    if gpus and wanted > gpus:
        who = f"{_name(launcher)} starts" if launcher else "the program starts"
        message = f"more ranks than GPUs: {who} {wanted} ranks on a node, but {source} {gpus}"
        is_training = job.is_python or own is not None  # other MPI programs share GPUs on purpose
        word = (launcher or job.program).words[0]
        yield finding(severity if is_sure and is_training else "warning", "too-many-ranks", message, word)


def _against_program(
    job: Job, launcher: Call, ranks: Ranks, machine: Machine, severity: Severity
) -> Iterator[Finding]:
    own = declared(job)
    if own is None or (not own.certain and (ranks.per_node == 1 or ranks.nodes != 1)):
        return
    name, word = _name(launcher), launcher.words[0]
    nodes = own.nodes or ranks.nodes or 1
    fix = " ".join(
        f"{option} {value}" for option, value in layout_options(launcher, own.per_node, nodes).items()
    )
    # With one task on a node, the program may start the other ranks itself.
    severity = severity if own.certain and ranks.per_node != 1 else "warning"
    if leaves_count_open(job, launcher, machine.files):
        message = (
            f"{name} is given no rank count, so it starts one for every slot or core: more ranks than the "
            f"{own.per_node * nodes} GPUs of the program's {own.written}; add {fix}"
        )
        yield finding(severity, "too-many-ranks", message, word)
    elif ranks.per_node not in (None, own.per_node) and (own.nodes in (None, ranks.nodes) or not ranks.nodes):
        message = (
            f"{name} starts {ranks.per_node} ranks on a node, but the program has {own.written}; use {fix}"
        )
        yield finding(severity, "layout", message, word)
    elif launcher.name in ("openmpi", "mpich") and not launcher.find("np", "host", "hostfile"):
        return  # the allocation will decide how many nodes there are
    elif own.nodes and ranks.total not in (None, own.per_node * own.nodes):
        message = f"{name} starts {ranks.total} ranks in all, but the program has {own.written}; use {fix}"
        yield finding(severity, "layout", message, word)
    elif own.nodes and ranks.nodes not in (None, own.nodes) and launcher.name not in ("openmpi", "mpich"):
        yield finding(
            severity, "layout", f"{name} uses {ranks.nodes} nodes, but the program has {own.written}", word
        )


def _nested(
    job: Job, launcher: Call, ranks: Ranks, machine: Machine, severity: Severity
) -> Iterator[Finding]:
    outer = job.launchers[-2]
    tasks, word = ranks_of(job, outer, machine.files), launcher.words[0]
    # One task of several may be started in a loop, or with options that we cannot see.
    if outer.partial or launcher.partial or not tasks.total or tasks.total == 1 or not ranks.nodes:
        return
    if tasks.total != ranks.nodes and not launcher.find("standalone"):
        message = (
            f"{_name(outer)} starts {launcher.name} {tasks.total} times, but that expects {ranks.nodes} "
            "nodes with one launcher on each"
        )
        is_own_count = outer.find("ntasks", "np") or allocated(job.context.variables, machine.files).total
        yield finding(severity if is_own_count and ranks.nodes > 1 else "warning", "layout", message, word)
    elif ranks.nodes > 1 and (rank := node_rank(job, launcher)) is not None:
        message = (
            f"every node gets node rank {rank}; have each task work it out, as in "
            "srun bash -c '... --node_rank $SLURM_NODEID'"
        )
        yield finding("warning", "layout", message, word)
