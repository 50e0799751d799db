"""Whether this node is fit for another attempt."""

import errno
import os
import tempfile
from pathlib import Path

from guarded_run.probing import gpus

# A full disk or quota is usually the user's, and as full on any other node.
_BROKEN_DISK = (errno.EIO, errno.EROFS, errno.ESTALE, errno.ENOTCONN, errno.ESHUTDOWN)


def node_fault(run_dir: Path, expected_gpus: int | None) -> str | None:
    return _gpu_fault(expected_gpus) or _disk_fault(run_dir)


def _gpu_fault(expected: int | None) -> str | None:
    found = gpus.readings()
    if found is None:
        return "the GPU driver does not answer" if expected and gpus.has_driver() else None
    for gpu in found:
        if gpu.lost:
            return f"GPU {gpu.index} has fallen off the bus"
        if gpu.remap_failed:
            return f"GPU {gpu.index} has bad memory that it could not remap"
        # The count alone stays up after the GPU has mended itself.
        if gpu.ecc_errors and gpu.remap_pending:
            return f"GPU {gpu.index} has uncorrected ECC errors and needs a reset"
    if expected and len(found) < expected:
        return f"only {len(found)} of {expected} GPUs are present"
    return None


def _disk_fault(folder: Path) -> str | None:
    try:
        with tempfile.TemporaryFile(dir=folder, buffering=0) as file:
            file.write(b"\n")
            os.fsync(file.fileno())
    except OSError as error:
        if error.errno in _BROKEN_DISK:
            return f"cannot write to {folder}: {error.strerror}"
    return None
