"""What a thread waits for, from its stack, its source line and the system call that it is in."""

import os
import re
from collections.abc import Collection, Sequence
from pathlib import Path

from guarded_run.judging.samples import Wait
from guarded_run.probing.processes import Process
from guarded_run.probing.pyspy import Frame
from guarded_run.probing.sources import source_of

_CALLS = {
    "x86_64": {
        "futex": (202, 449, 455, 65, 220),
        "sleep": (35, 230, 34, 128, 130),
        "select": (23, 270),
        "poll": (7, 271, 232, 281, 441),
        "read": (0, 17, 19, 43, 45, 47, 288),
        "write": (1, 18, 20, 42, 44, 46),
        "child": (61, 247),
        "file-lock": (72, 73),
    },
    "aarch64": {
        "futex": (98, 449, 455, 192, 193),
        "sleep": (101, 115, 133, 137),
        "select": (72,),
        "poll": (73, 22, 441),
        "read": (63, 65, 67, 202, 207, 212, 242),
        "write": (64, 66, 68, 203, 206, 211),
        "child": (95, 260),
        "file-lock": (25, 32),
    },
}
_CALL_NAMES = {
    str(number): name for name, numbers in _CALLS.get(os.uname().machine, {}).items() for number in numbers
}

# Frames that do the waiting for their caller. Their deadlines and retry counts are not work.
_WAITING_FILE = re.compile(
    r"/python[^/]*/(threading|queue|selectors|subprocess|multiprocessing/\w+|concurrent/futures/_base"
    r"|asyncio/(base_events|runners))\.py$|/filelock/\w+\.py$"
)
_LOADER_WAITS = ("_try_get_data", "_get_data")
_DEBUGGER_FILE = re.compile(r"/(pdb|pydevd|code)\.py$|/(ipdb|pudb|IPython/terminal)/")
_COLLECTIVE_FILE = re.compile(
    r"/torch/(distributed/(distributed_c10d|_functional_collectives|c10d_logger|utils)|nn/parallel/distributed)\.py$"
    r"|/(horovod|mpi4py)/|/deepspeed/comm/|/jax/experimental/multihost_utils\.py$"
)
_COLLECTIVE_LINE = re.compile(r"\.(barrier|broadcast|all_?(reduce|gather|to_?all)|reduce_scatter|wait)\w*\(")
_MPI_LINE = re.compile(
    r"(?<!np)(?<!numpy)(?<!torch)(?<!functools)\.i?(barrier|bcast|(all)?(reduce|gather)(_scatter|v)?|scatterv?"
    r"|alltoall[vw]?|[sbr]?send|(send)?recv|m?probe|wait(all|any|some)?|fence|finalize)\(",
    re.IGNORECASE,
)
_MEETING = ("init_process_group", "_create_c10d_store", "_store_based_barrier", "_env_rendezvous_handler")
_LOCK_LINE = re.compile(r"\.(acquire|get|join)\(|^\s*with ")
_EXIT_FUNCTIONS = ("_shutdown", "_exit_function", "_python_exit", "_run_finalizers")
_FIRST_FRAMES = ("<module>", "_run_module_as_main", "_bootstrap")  # the last: forked from a thread


def without_waiting(frames: Sequence[Frame]) -> Sequence[Frame]:
    for index, frame in enumerate(frames):
        if not (
            _WAITING_FILE.search(frame.filename) or (frame.in_library and frame.function in _LOADER_WAITS)
        ):
            return frames[index:]
    return frames[-1:]


def waiting_part(frames: Sequence[Frame]) -> Sequence[Frame]:
    return frames[: len(frames) - len(without_waiting(frames))]


def is_meeting(frames: Sequence[Frame]) -> bool:
    """The ranks are still finding each other."""
    return any(frame.in_library and frame.function in _MEETING for frame in frames)


def is_exiting(frames: Sequence[Frame]) -> bool:
    """The program has ended, and its interpreter joins threads or runs exit handlers."""
    return (
        not frames
        or frames[-1].function not in _FIRST_FRAMES
        or any(frame.function in _EXIT_FUNCTIONS and _WAITING_FILE.search(frame.filename) for frame in frames)
    )


def held(process: Process, frames: Sequence[Frame]) -> Wait | None:
    """Whether something outside the job keeps it from running."""
    if process.state == "t" or process.status.get("TracerPid"):
        return "debugger"
    if process.state == "T" or re.search("freezer|refrigerator", process.read("wchan")):
        return "stopped"
    debugged = any(frame.in_library and _DEBUGGER_FILE.search(frame.filename) for frame in frames)
    return "debugger" if debugged else None


def wait_of(process: Process, tid: int, frames: Sequence[Frame], job_pids: Collection[int]) -> Wait:
    call, *arguments = process.read(f"task/{tid}/syscall").split() or [""]
    running = call == "running"
    call = _CALL_NAMES.get(call, "")
    top = frames[0]
    line = "" if top.in_library else source_of(top, process).line(top.line).partition("#")[0]
    waiting_files = " ".join(frame.filename for frame in waiting_part(frames))
    if not running and (_COLLECTIVE_FILE.search(top.filename) or is_meeting(frames)):
        return "collective"
    # CUDA and MPI spin while they wait, or doze.
    if running and top.filename.endswith("/distributed_c10d.py"):
        return "collective"
    if (running or call in ("sleep", "futex")) and _MPI_LINE.search(line) and process.uses_mpi:
        return "collective"
    if running:
        return "running"
    if any(thread.tid == tid and thread.state == "D" for thread in process.threads):
        return "file"
    if call in ("read", "write"):
        return _descriptor_wait(process, int(arguments[0], 16), call, waiting_files)
    if call == "child" or re.search(r"subprocess|popen_", waiting_files):
        return "child"
    if "asyncio" in waiting_files:
        return "event-loop"
    if call == "sleep" or "sleep(" in line or (call == "select" and arguments[0] == "0x0"):
        return "sleep"
    if call in ("poll", "select"):
        return "pipe" if "multiprocessing" in waiting_files else "socket"
    if call == "file-lock":
        return "lock" if _holds_file_lock(process.pid, job_pids) else "file"
    if call == "futex":
        if top.in_library and top.function in ("_engine_run_backward", "backward"):
            return "backward"
        if process.in_process_group and (
            "/torch/distributed/" in top.filename or _COLLECTIVE_LINE.search(line)
        ):
            return "collective"
        return "lock" if waiting_files or _LOCK_LINE.search(line) else "native-lock"
    return "unknown"


def _descriptor_wait(process: Process, fd: int, call: str, waiting_files: str) -> Wait:
    name = process.open_files.get(fd, "")
    if call == "write" and fd in (1, 2):
        return "output"
    if call == "read" and (fd == 0 or name.startswith(("/dev/pts/", "/dev/tty"))):
        return "debugger"
    if "subprocess" in waiting_files:
        return "child"
    if name.startswith(("pipe:", "anon_inode:")) or "multiprocessing" in waiting_files:
        return "pipe"
    return "socket" if name.startswith("socket:") else "file"


def _holds_file_lock(waiter: int, job_pids: Collection[int]) -> bool:
    """Whether the job itself holds the lock that `waiter` wants. Waiters follow their holder in the list."""
    try:
        rows = re.findall(r"(?m)^(\d+):\s+(->)?.*?\s(\d+) \w+:\w+:\d+", Path("/proc/locks").read_text())
    except OSError:
        return False
    wanted = {lock for lock, waits, pid in rows if waits and int(pid) == waiter}
    return any(lock in wanted and not waits and int(pid) in job_pids for lock, waits, pid in rows)
