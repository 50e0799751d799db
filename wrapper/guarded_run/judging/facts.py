"""Facts that corrections and advice depend on, from the deciding error or the log's last lines."""

import re
from collections.abc import Sequence

from guarded_run.causes import Cause
from guarded_run.judging.incidents import Incident
from guarded_run.reading.lines import text_of

_MIB = {"b": 2**-20, "k": 2**-10, "m": 1, "g": 2**10, "t": 2**20}
_SIZE = r"(\d{1,15}(?:\.\d{1,9})?) ?([KMGT]i?B|bytes)"
_AT_INIT = rb"in (?:set_device|init_process_group|barrier|_lazy_init|_?new_process_group\w*|mem_get_info)$"
_GATHERING = (
    r"(?i)initializing (?:distributed|ddp).*MEMBER: |Waiting in store based barrier|distributed init \(rank"
    r"|Initializing TorchBackend|initializing torch distributed"
)
_LAST_LINES = (
    ("torch_extensions", "while PyTorch builds an extension", r"PyTorch extensions root|Emitting ninja"),
    ("nccl_init", "in NCCL's set-up or first collective", r"NCCL INFO (?!.*(?:Destroy|Abort|[Cc]los))"),
    ("nccl_init", "in NCCL's set-up or first collective", r"NCCL version \S+$"),
    ("members_missing", "while the ranks gather", _GATHERING),
)


def facts_of_last_lines(lines: Sequence[str]) -> dict[str, str]:
    """Start-up lines after which jobs are known to hang. A bar that stands at 0 may follow them."""
    last = next((line for line in reversed(lines) if not re.search(r" 0/\d+ \[00:00<[^]]*\]$", line)), "")
    for name, place, pattern in _LAST_LINES:
        if re.search(pattern, last):
            return {name: "1", "stops_in": place}
    return {}


def _mib(pattern: str, text: str) -> float | None:
    found = re.search(pattern.replace("SIZE", _SIZE), text)
    return float(found[1]) * _MIB[found[2][0].lower()] if found else None


def facts_of_error(root: Incident) -> dict[str, str]:
    text, facts = root.message, {"rule": root.rule.name}
    if root.rule.name == "ray-worker-vanished":
        facts["probable"] = "1"
    if root.own_frame:
        facts["location"] = text_of(root.own_frame).removeprefix("File ")
    if found := re.search(r"No module named '([\w.]{1,80})'", text):
        facts["module"] = found[1]
    if (
        found := re.search(r"(?:port:? |:)(\d{4,5})\b(?!\])", text)
        if root.cause is Cause.PORT_IN_USE
        else None
    ):
        facts["port"] = found[1]
    if re.search(r"SeqNum=1,", text):
        facts["first_collective"] = "1"
    if re.search(r"\.triton|triton/cache", text) or any(b"triton/runtime/cache" in f for f in root.frames):
        facts["triton_cache"] = "1"
    if root.cause is Cause.GPU_OOM:
        facts |= _memory_facts(text)
        if any(re.search(_AT_INIT, frame) for frame in root.frames[-3:]):
            facts["oom_at_init"] = "1"
    return facts


def _memory_facts(text: str) -> dict[str, str]:
    allocated = _mib(r"SIZE (?:already allocated|is allocated by PyTorch)", text)
    reserved = _mib(r"SIZE reserved in total", text)
    unallocated = _mib(r"SIZE is reserved by PyTorch but unallocated", text)
    if unallocated is None and allocated is not None and reserved is not None:
        unallocated = reserved - allocated
    capacity = _mib(r"total capac\w+ of SIZE", text) or _mib(r"SIZE total capacity", text)
    free = _mib(r"SIZE (?:is )?free", text)
    sizes = {
        "tried_to_allocate_mib": _mib(r"(?i)tr(?:ied|ying) to allocate SIZE", text),
        "reserved_unallocated_mib": unallocated,
        "gpu_capacity_mib": capacity,
    }
    facts = {name: str(round(size)) for name, size in sizes.items() if size is not None}
    if capacity and free is not None and allocated is not None and unallocated is not None:
        # CUDA's context and NCCL's buffers take a few GiB that PyTorch does not count.
        elsewhere = capacity - free - allocated - unallocated
        if elsewhere > max(capacity / 4, 3072):
            facts |= {"gpu_shared": "1", "held_elsewhere_mib": str(round(elsewhere))}
    return facts
