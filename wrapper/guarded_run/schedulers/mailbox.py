"""Where the guard of a job from `guarded-run submit` tells the daemon which run folder is its own."""

import json
import os
import stat
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

import msgspec

from guarded_run.records.files import replace_file

VARIABLE = "GUARDED_RUN_MAILBOX"
CONDOR_ATTRIBUTE = "GuardedRunMailbox"


class Announcement(msgspec.Struct, frozen=True, kw_only=True):
    run_dir: str
    pid: int  # the guard's: a later one in the same folder belongs to some other job
    node_memory: int  # MiB
    log: str | None = None  # the scheduler's file for standard error
    log_start: int = 0  # what lies before is an earlier job's


def announce(environ: Mapping[str, str], run_dir: Path) -> None:
    """Never raises. Of several guards in one job, the last to start is the one that is looked after."""
    mailbox = environ.get(VARIABLE)
    task = environ.get("SLURM_ARRAY_TASK_ID") or environ.get("PBS_ARRAY_INDEX") or ""
    with suppress(OSError):
        if "_CONDOR_JOB_AD" in environ:
            from guarded_run.schedulers.condor_ads import Ad

            ad = Ad.read(environ["_CONDOR_JOB_AD"])
            mailbox, task = ad.text(CONDOR_ATTRIBUTE), str(ad.number("ProcId"))
        if mailbox:
            stderr = os.fstat(2)
            announcement = Announcement(
                run_dir=os.path.abspath(run_dir),
                pid=os.getpid(),
                node_memory=node_memory(),
                log=os.readlink("/proc/self/fd/2") if stat.S_ISREG(stderr.st_mode) else None,
                log_start=stderr.st_size,
            )
            replace_file(_slot(mailbox, task), json.dumps(msgspec.to_builtins(announcement)).encode())


def collect(mailbox: str, task: str) -> Announcement | None:
    """None if no guard has started. Other troubles with the file system are raised, as they may pass."""
    try:
        return msgspec.convert(json.loads(_slot(mailbox, task).read_bytes()), Announcement)
    except (FileNotFoundError, ValueError):
        return None


def announced_tasks(mailbox: str) -> set[str]:
    with suppress(OSError):
        return {name[5:-5] for name in os.listdir(mailbox) if name.startswith("task-")}
    return set()


def node_memory() -> int:
    """MiB that a job can hope to get of this machine: schedulers keep some back."""
    return int(0.9 * os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")) >> 20


def _slot(mailbox: str, task: str) -> Path:
    return Path(mailbox, f"task-{task}.json" if task.isdecimal() else "job.json")
