"""The changes that are known to help against each cause, best first."""

import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.commands.draft import Draft
from guarded_run.commands.launch import Edit
from guarded_run.commands.layout import Declared, allocated, declared, job_ranks, visible_gpus
from guarded_run.commands.rules import Rule
from guarded_run.commands.trainer import Trainer
from guarded_run.commands.tuning import NotEquivalent, fewer_workers, halve_micro_batch
from guarded_run.commands.words import UNKNOWN, number
from guarded_run.judging.findings import Diagnosis

_FRAGMENTED_MIB = 1024  # with less than this reserved but unused, expandable segments are not known to help
_USUAL_IB_TIMEOUT = 20
_LONG_IB_TIMEOUT = 22


class Remedy(Struct, frozen=True):
    """Without edits, the reason is advice."""

    name: str
    reason: str
    edits: Sequence[Edit] = ()
    needs: str | None = None  # why the guard may not apply it by itself
    repeats: bool = False  # it may be applied again, and is never taken back


class Failure(Struct, frozen=True, kw_only=True):
    """A diagnosis, with what the supervisor saw of the machine."""

    diagnosis: Diagnosis
    started: bool  # it got to its first step
    has_checkpoint: bool = False
    allow_tuning: bool = False
    gpus: int | None = None
    nvlink: bool = False
    free_port: int | None = None
    open_files: tuple[int, int] = (0, 0)  # the soft limit, and the highest that it may be
    folders: Mapping[str, str] = {}


def remedies(
    failure: Failure, draft: Draft, trainer: Trainer | None, rules: Sequence[Rule]
) -> Iterator[Remedy]:
    cause, facts = failure.diagnosis.cause, _facts(failure, draft)
    tuning = None if failure.allow_tuning else "It can change results slightly; --allow-tuning permits it"
    for rule in rules:
        if rule.applies(failure.diagnosis, facts) and (edits := rule.edits(draft.variables, failure.folders)):
            yield Remedy(rule.name, rule.reason, edits, tuning if rule.tuning else None)
    if cause is Cause.PORT_IN_USE and failure.free_port:
        edit = Edit("port", facts.get("port", ""), str(failure.free_port))
        yield Remedy("free-port", "another process holds the port", [edit])
    if cause is Cause.GPU_MAPPING:
        yield from _layout(failure, draft, facts)
    if cause is Cause.GPU_OOM and not facts.get("oom_at_init"):
        yield from _expandable_segments(draft.variables, facts)
        if trainer and not facts.get("gpu_shared"):
            yield _smaller_batch(failure, trainer, tuning)
    soft, highest = failure.open_files
    if cause is Cause.OPEN_FILES and (draft.open_files or soft) < highest:
        edit = Edit("open-files", str(soft), str(highest))
        yield Remedy("more-open-files", "the job ran out of file descriptors", [edit])
    is_loader = cause in (Cause.HOST_OOM, Cause.SHM_EXHAUSTED, Cause.OPEN_FILES) and not facts.get("nccl_shm")
    if is_loader and trainer and (edits := fewer_workers(trainer)):
        reason = "each loader worker holds memory, shared memory and files"
        yield Remedy("fewer-workers", reason, edits, tuning, repeats=True)
    if cause in (Cause.NETWORK, Cause.RENDEZVOUS):
        yield from _network(failure, draft.variables, facts)


def _facts(failure: Failure, draft: Draft) -> dict[str, str]:
    nodes = job_ranks(draft.job, draft.files).nodes if draft.job else None
    own = declared(draft.job) if draft.job else None
    facts = {"nodes": str(nodes or (own and own.nodes) or allocated(draft.variables, draft.files).nodes or 1)}
    facts |= failure.diagnosis.facts
    started = failure.started and "first_collective" not in facts
    return facts | {"started": str(int(started))} | ({"nvlink": "1"} if failure.nvlink else {})


def _layout(failure: Failure, draft: Draft, facts: Mapping[str, str]) -> Iterator[Remedy]:
    job = draft.job
    if job is None or job.launcher is None:
        return
    ranks, own = job_ranks(job, draft.files), declared(job) or _printed_layout(facts)
    gpus = number(facts.get("gpus")) or failure.gpus or visible_gpus(draft.variables)
    nodes = (own and own.nodes) or ranks.nodes or number(facts["nodes"]) or 1
    if own and gpus and own.per_node > gpus:
        reason = f"The program asks for {own.written}, but a node shows {gpus}: look for a missing GPU."
        yield Remedy("missing-gpu", reason)
    elif (
        own
        and ranks.per_node != own.per_node
        and (own.certain or (own.per_node > 1 and (own.nodes or nodes == 1)))
    ):
        reason = f"the launcher's ranks did not match the program's {own.written}"
        yield Remedy("declared-layout", reason, [Edit("layout", str(nodes), str(own.per_node))])
    elif not own and gpus and (ranks.per_node is None or ranks.per_node > gpus):
        needs = "Fewer ranks change the global batch, and would hide a GPU that has failed"
        yield Remedy(
            "one-rank-a-gpu", f"a node shows {gpus} GPUs", [Edit("layout", str(nodes), str(gpus))], needs
        )


def _printed_layout(facts: Mapping[str, str]) -> Declared | None:
    """A program that takes its layout from a file prints it as it starts."""
    devices, nodes = number(facts.get("declared_devices")), number(facts.get("declared_nodes"))
    return Declared(devices, nodes, f"devices: {devices}", certain=False) if devices and nodes else None


def _expandable_segments(variables: Mapping[str, str], facts: Mapping[str, str]) -> Iterator[Remedy]:
    unused, wanted = (
        number(facts.get(name, "").partition(".")[0]) or 0
        for name in ("reserved_unallocated_mib", "tried_to_allocate_mib")
    )
    names = ("PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF", "PYTORCH_ALLOC_CONF")
    name = next((name for name in names if variables.get(name)), names[0])
    old = variables.get(name, "")
    if unused >= max(wanted, _FRAGMENTED_MIB) and not re.search(f"expandable|cudaMallocAsync|{UNKNOWN}", old):
        edit = Edit("variable", name, f"{old},expandable_segments:True".lstrip(","))
        reason = f"memory is fragmented: {unused} MiB were reserved but unused"
        yield Remedy("expandable-segments", reason, [edit])


def _smaller_batch(failure: Failure, trainer: Trainer, tuning: str | None) -> Remedy:
    try:
        edits = halve_micro_batch(trainer, has_checkpoint=failure.has_checkpoint)
    except NotEquivalent as why:
        return Remedy("halve-micro-batch", f"The micro batch was left alone: {why}.")
    reason = "half the micro batch needs less GPU memory; the global batch is the same"
    needs = None if trainer.profile.language_model else tuning
    return Remedy("halve-micro-batch", reason, edits, needs, repeats=True)


def _network(failure: Failure, variables: Mapping[str, str], facts: Mapping[str, str]) -> Iterator[Remedy]:
    timeout = number(variables.get("NCCL_IB_TIMEOUT")) or _USUAL_IB_TIMEOUT
    if facts.get("ib_status") == "12" and failure.started and timeout < _LONG_IB_TIMEOUT:
        edit = Edit("variable", "NCCL_IB_TIMEOUT", str(_LONG_IB_TIMEOUT))
        yield Remedy(
            "longer-ib-timeout", "an InfiniBand transfer timed out on a link that had worked", [edit]
        )
    # NCCL reads its value as a prefix or a list, and Gloo needs one exact name.
    interface = re.fullmatch(r"=?([\w.-]+\d)", variables.get("NCCL_SOCKET_IFNAME", ""))
    if facts.get("loopback_peer") and interface and "GLOO_SOCKET_IFNAME" not in variables:
        edit = Edit("variable", "GLOO_SOCKET_IFNAME", interface[1])
        yield Remedy("gloo-interface", "Gloo tried a loopback address; this is NCCL's interface", [edit])
