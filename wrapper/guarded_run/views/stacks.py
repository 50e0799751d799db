"""Asks a live guard for its job's stacks."""

import os
import time
from pathlib import Path

import msgspec

from guarded_run.errors import UsageError
from guarded_run.judging.findings import Group
from guarded_run.records.files import open_for_append
from guarded_run.records.folder import RunFolder
from guarded_run.views.runs import read_run

_POLL_SECONDS = 0.2


def request_stacks(run_dir: Path, timeout: float) -> list[Group] | None:
    """None if the run ends first. It goes through the run folder, and so works from other hosts."""
    folder = RunFolder(run_dir)
    request, answer = folder.stacks_request, folder.stacks
    earlier = _version(answer)
    try:
        os.close(open_for_append(request))
    except OSError as error:
        raise UsageError(f"cannot ask for stacks in {run_dir}: {error.strerror}") from None
    deadline = time.monotonic() + timeout
    try:
        while _version(answer) == earlier:
            if read_run(run_dir, time.time()).state != "running":
                return None
            if time.monotonic() > deadline:
                raise UsageError(f"the guard did not answer in {timeout:g}s; it may be suspended or gone")
            time.sleep(_POLL_SECONDS)
    finally:
        request.unlink(missing_ok=True)
    try:
        return msgspec.json.decode(answer.read_bytes(), type=list[Group])
    except (OSError, msgspec.DecodeError, UnicodeDecodeError) as error:
        raise UsageError(f"{answer} is damaged: {error}") from None


def _version(path: Path) -> tuple[int, int] | None:
    """Opened, not only looked at: NFS checks with the server on open."""
    try:
        with path.open("rb") as file:
            found = os.fstat(file.fileno())
    except OSError:
        return None
    return found.st_ino, found.st_mtime_ns
