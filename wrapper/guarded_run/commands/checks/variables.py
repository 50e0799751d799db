"""Variables that are misspelt, renamed, never exported, or left on from debugging."""

from collections.abc import Iterator
from functools import cache
from itertools import islice
from pathlib import Path

from guarded_run.commands.checks.findings import Finding, finding
from guarded_run.commands.command import Job, Reading

_CHECKED = (
    "NCCL",
    "NCLL",
    "NCC_",
    "NNCL",
    "NCL_",
    "CUDA",
    "CUAD",
    "CDUA",
    "TORCH",
    "PYTORCH",
    "GLOO",
    "HIP_",
    "OMP_",
)
_FOR_LIBRARIES = (
    *("NCCL_", "TORCH_", "PYTORCH_", "VLLM_", "GLOO_", "NVTE_", "TRITON_", "CUBLAS_", "XLA_", "UCX_", "FI_"),
    *("HF_HOME", "HF_HUB_", "WANDB_MODE", "TOKENIZERS_PARALLELISM", "PYTHONUNBUFFERED"),
)
_RENAMED = {
    f"NCCL_{name}": f"TORCH_NCCL_{name}"
    for name in (
        *("ASYNC_ERROR_HANDLING", "BLOCKING_WAIT", "DESYNC_DEBUG", "ENABLE_TIMING", "AVOID_RECORD_STREAMS"),
        *("USE_TENSOR_REGISTER_ALLOCATOR_HOOK", "USE_COMM_NONBLOCKING"),
    )
} | {
    "NCCL_MIN_NRINGS": "NCCL_MIN_NCHANNELS",
    "NCCL_MAX_NRINGS": "NCCL_MAX_NCHANNELS",
    "NCCL_IB_GDR_LEVEL": "NCCL_NET_GDR_LEVEL",
}
_DEBUGGING = {
    ("CUDA_LAUNCH_BLOCKING", "1"): "makes the CPU wait for every kernel",
    ("HIP_LAUNCH_BLOCKING", "1"): "makes the CPU wait for every kernel",
    ("AMD_SERIALIZE_KERNEL", "3"): "makes the CPU wait for every kernel",
    ("TORCH_DISTRIBUTED_DEBUG", "DETAIL"): "adds a barrier to every collective",
    ("NCCL_DEBUG", "TRACE"): "can log every NCCL call",
    ("TORCH_NCCL_NAN_CHECK", "1"): "scans the input of every collective",
    ("PYTORCH_NO_CUDA_MEMORY_CACHING", "1"): "turns off PyTorch's memory cache",
    ("TRITON_INTERPRET", "1"): "runs Triton's kernels on the CPU",
}
_SHORTEST_FOR_TWO_SLIPS = 16
_MOST_VARIABLES = 1000


def check_variables(job: Job, reading: Reading) -> Iterator[Finding]:
    variables, assigned = job.context.variables, job.context.assigned
    for name, value in islice(variables.items(), _MOST_VARIABLES):
        word = assigned.get(name)
        if effect := _DEBUGGING.get((name, value.upper())):
            yield finding("warning", "debugging", f"{name}={value} is for debugging: it {effect}", word)
        elif name in _RENAMED:
            if _RENAMED[name] not in variables:
                yield finding("warning", "renamed", f"{name} was renamed to {_RENAMED[name]}", word)
        elif name not in reading.used and (slip := _misspelling(name)):
            meant, slips = slip
            is_sure = slips <= 1 and word is not None and meant not in variables
            message = f"{name} has no effect and looks like a typo; did you mean {meant}?"
            yield finding("error" if is_sure else "warning", "misspelt", message, word)


def check_exports(reading: Reading) -> Iterator[Finding]:
    for word in reading.unexported[:_MOST_VARIABLES]:
        name = word.text.partition("=")[0]
        slip = _misspelling(name)
        is_for_library = name.startswith(_FOR_LIBRARIES) or (name.startswith(_CHECKED) and name in _known())
        if slip or is_for_library:
            message = f"{name} is set but not exported, so the job does not see it; write export {name}=..."
            typo = f"{name} is not exported and looks like a typo; did you mean export {slip and slip[0]}?"
            yield finding("warning", "not-exported", typo if slip else message, word)


@cache
def _known() -> frozenset[str]:
    return frozenset(Path(__file__).with_name("variables.txt").read_text(encoding="ascii").split())


@cache
def _misspelling(name: str) -> tuple[str, int] | None:
    """The known name that it is close to, and how many slips away."""
    upper = name.upper()
    if not upper.startswith(_CHECKED) or name in _known() or name[-1].isdigit() or len(name) > 60:
        return None
    most = 2 if len(name) >= _SHORTEST_FOR_TWO_SLIPS else 1
    near = (known for known in _known() if abs(len(known) - len(name)) <= most and len(known) > 9)
    slips, meant = min(((_slips(upper, known, most), known) for known in near), default=(most + 1, ""))
    return (meant, slips) if slips <= most else None


def _slips(one: str, other: str, most: int) -> int:
    """Letters added, dropped, changed or swapped; any number above `most` is `most + 1`."""
    while one and other and one[0] == other[0]:
        one, other = one[1:], other[1:]
    if not one or not other or not most:
        return min(len(one) + len(other), most + 1)
    rests = [(one[1:], other), (one, other[1:]), (one[1:], other[1:])]
    if one[:2] == other[1::-1]:
        rests.append((one[2:], other[2:]))
    return 1 + min(_slips(*rest, most - 1) for rest in rests)
