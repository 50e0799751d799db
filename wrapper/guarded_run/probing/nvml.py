"""Prints what NVML knows of each GPU. It runs as a child: a sick driver can hang or crash its caller."""

import contextlib
import json
import os
import sys
from collections.abc import Callable
from typing import Any

import pynvml

_ALL_LINKS = 0xFFFFFFFF


def _ask(function: Callable[..., Any], *arguments: object) -> Any:
    """None where this GPU or driver does not offer the reading."""
    try:
        return function(*arguments)
    except pynvml.NVMLError_GpuIsLost:
        raise
    except pynvml.NVMLError:
        return None


def _memory_percent(handle: object, now: int | None, since: int) -> int | None:
    """The highest since the last look, or a glance could fall between two kernels."""
    _, samples = _ask(pynvml.nvmlDeviceGetSamples, handle, pynvml.NVML_MEMORY_UTILIZATION_SAMPLES, since) or (
        0,
        [],
    )
    values = [sample.sampleValue.uiVal for sample in samples if sample.timeStamp >= since]
    return max(values if now is None else [now, *values], default=None)


def _nvlink_bytes(handle: object) -> int | None:
    wanted = (pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_TX, pynvml.NVML_FI_DEV_NVLINK_THROUGHPUT_DATA_RX)
    fields = _ask(pynvml.nvmlDeviceGetFieldValues, handle, [(field, _ALL_LINKS) for field in wanted]) or []
    kibibytes = [field.value.ullVal for field in fields if field.nvmlReturn == pynvml.NVML_SUCCESS]
    return 1024 * sum(kibibytes) if kibibytes else None


def _read(index: int, since: int) -> dict[str, object]:
    handle = pynvml.nvmlDeviceGetHandleByIndex(index)
    rates = _ask(pynvml.nvmlDeviceGetUtilizationRates, handle)
    remapped = _ask(pynvml.nvmlDeviceGetRemappedRows, handle) or (0, 0, 0, 0)
    errors = (pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED, pynvml.NVML_VOLATILE_ECC)
    links = range(pynvml.NVML_NVLINK_MAX_LINKS)
    return {
        "busy_percent": rates and rates.gpu,
        "memory_percent": _memory_percent(handle, rates and rates.memory, since),
        "nvlink_bytes": _nvlink_bytes(handle),
        "pids": [process.pid for process in _ask(pynvml.nvmlDeviceGetComputeRunningProcesses, handle) or ()],
        "nvlink": any(_ask(pynvml.nvmlDeviceGetNvLinkState, handle, link) for link in links),
        "ecc_errors": _ask(pynvml.nvmlDeviceGetTotalEccErrors, handle, *errors) or 0,
        "remap_pending": bool(remapped[2] or _ask(pynvml.nvmlDeviceGetRetiredPagesPendingStatus, handle)),
        "remap_failed": bool(remapped[3]),
    }


def main(since: int) -> None:
    """`since` is in microseconds of the epoch."""
    pynvml.nvmlInit()
    readings = []
    for index in range(pynvml.nvmlDeviceGetCount()):
        with contextlib.suppress(pynvml.NVMLError_NoPermission):  # another job's GPU
            try:
                readings.append({"index": index, **_read(index, since)})
            except (pynvml.NVMLError_GpuIsLost, pynvml.NVMLError_Unknown):
                readings.append({"index": index, "lost": True})
    json.dump(readings, sys.stdout)
    sys.stdout.flush()
    os._exit(0)  # nvmlShutdown can take a second


if __name__ == "__main__":
    main(int(sys.argv[1]))
