"""The node's GPUs and its RDMA ports."""

import contextlib
import ctypes
import subprocess
import sys
import time
from collections.abc import Collection
from functools import cache
from pathlib import Path

import msgspec

from guarded_run.judging.samples import GpuSample

_ANSWER_SECONDS = 10.0
_RDMA_PORTS = Path("/sys/class/infiniband")
# InfiniBand and RoCE count words of 4 bytes; EFA counts bytes.
_RDMA_COUNTERS = {"counters/port_xmit_data": 4, "counters/port_rcv_data": 4, "hw_counters/[rt]x_bytes": 1}

_unanswered: list[subprocess.Popen[bytes]] = []


class Reading(GpuSample, frozen=True, kw_only=True):
    nvlink: bool = False
    ecc_errors: int = 0  # uncorrected, since the driver was loaded
    remap_pending: bool = False
    remap_failed: bool = False
    lost: bool = False


class Inventory(msgspec.Struct, frozen=True):
    count: int
    nvlink: bool


@cache
def has_driver() -> bool:
    try:
        ctypes.CDLL("libnvidia-ml.so.1")
    except OSError:
        return False
    return True


def readings(timeout: float = _ANSWER_SECONDS, since: float = 0.0) -> list[Reading] | None:
    """None without a driver, or if it gives no answer."""
    # A child that is stuck in the driver outlives SIGKILL. Never wait for it, and do not add another.
    _unanswered[:] = [child for child in _unanswered if child.poll() is None]
    if not has_driver() or _unanswered:
        return None
    command = [sys.executable, "-P", str(Path(__file__).with_name("nvml.py")), str(int(since * 1e6))]
    try:
        child = subprocess.Popen(
            command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        return msgspec.json.decode(child.communicate(timeout=timeout)[0], type=list[Reading])
    except subprocess.TimeoutExpired:
        child.kill()
        _unanswered.append(child)
    except (OSError, msgspec.DecodeError):
        pass
    return None


def inventory() -> Inventory | None:
    found = readings()
    return None if found is None else Inventory(len(found), any(gpu.nvlink for gpu in found))


def sample(job_pids: Collection[int], since: float, *, has_device: bool) -> tuple[GpuSample, ...]:
    """In a container or under MPS, NVML names other pids than ours. Then any GPU in use may be the job's."""
    found = readings(since=since) or []
    ours = [gpu for gpu in found if any(pid in job_pids for pid in gpu.pids)]
    if has_device and not ours:
        ours = [gpu for gpu in found if gpu.pids] or found
    return tuple(
        GpuSample(
            index=gpu.index,
            busy_percent=gpu.busy_percent,
            memory_percent=gpu.memory_percent,
            nvlink_bytes=gpu.nvlink_bytes,
            pids=tuple(pid for pid in gpu.pids if pid in job_pids),
        )
        for gpu in ours
    )


def wait_for_release(pids: Collection[int], timeout: float) -> bool:
    """The driver frees a dead process's memory some time after its end."""
    deadline = time.monotonic() + timeout
    while pids and has_driver():
        found = readings(max(min(deadline - time.monotonic(), _ANSWER_SECONDS), 1))
        if found is None or not any(pid in pids for gpu in found for pid in gpu.pids):
            return not _unanswered
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.25)
    return True


def rdma_bytes() -> int:
    """Of the whole node: the ports do not count by process."""
    total = 0
    for pattern, unit in _RDMA_COUNTERS.items():
        for path in _RDMA_PORTS.glob(f"*/ports/*/{pattern}"):
            with contextlib.suppress(OSError, ValueError):
                total += unit * int(path.read_bytes())
    return total
