"""Boils a rank's Python threads down to what may be recorded: frames, a kind of wait, and digests."""

import hashlib
import os
from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from guarded_run.judging.samples import LoopKind, Wait
from guarded_run.probing import waits
from guarded_run.probing.processes import Process
from guarded_run.probing.pyspy import Frame, PythonThread
from guarded_run.probing.sources import enclosing_loop

_DEEPEST = 60
_PLAIN_WAITS: tuple[Wait, ...] = ("sleep", "lock", "pipe", "socket", "child")
_PATIENT: tuple[Wait, ...] = ("running", "sleep", "socket", "file", "child", "event-loop", "collective")


class Activity(NamedTuple):
    wait: Wait
    frames: tuple[str, ...] = ()
    line: str = ""
    digest: str = ""
    loop: LoopKind = None
    delegated: bool = False


def activity(process: Process, threads: Sequence[PythonThread], job_pids: Collection[int]) -> Activity:
    """Of the main thread, and of the threads whose results it waits for."""
    frames = threads[0].frames if threads else ()
    shown = tuple(map(str, frames[:_DEEPEST]))
    own = next((frame for frame in frames if not frame.in_library), frames[0] if frames else "")
    hold = waits.held(process, frames)
    if hold or waits.is_exiting(frames):
        return Activity(hold or "exiting", shown, str(own), digest(process, [frames]))
    wait = waits.wait_of(process, process.pid, frames, job_pids)
    delegates = _delegates(frames, threads[1:])
    for thread in delegates:
        theirs = waits.wait_of(process, thread.os_thread_id or 0, thread.frames, job_pids)
        if theirs in (*_PATIENT, "unknown") and wait not in _PATIENT:
            wait = theirs
    if process.children and not delegates and _waits_for_a_pool(frames):
        wait = "child"
    loop: LoopKind = None
    stacks = [waits.without_waiting(stack) for stack in (frames, *(thread.frames for thread in delegates))]
    if wait != "collective" and not delegates and (found := enclosing_loop(frames, process)):
        index, around = found
        if around.kind == "waiting":  # wherever in the loop it is, it is at the same place
            loop, own = around.kind, replace(frames[index], line=around.first_line)
            stacks = [[own, *frames[index + 1 :]]]
        elif wait in _PLAIN_WAITS and not any(_may_poll(frame) for frame in frames[:index]):
            loop = around.kind
    return Activity(wait, shown, str(own), digest(process, stacks), loop, bool(delegates))


def _may_poll(frame: Frame) -> bool:
    """Otherwise a thread that has woken up has gone round its loop."""
    return frame.in_library and not frame.filename.endswith(("/threading.py", "/queue.py", "/socket.py"))


def activity_without_stack(process: Process) -> Activity:
    return Activity(waits.held(process, ()) or ("running" if process.state == "R" else "unknown"))


def _waits_for_a_pool(frames: Sequence[Frame]) -> bool:
    pools = ("futures/_base.py", "multiprocessing/pool.py")
    return any(frame.filename.endswith(pools) for frame in waits.waiting_part(frames))


def _delegates(main: Sequence[Frame], others: Sequence[PythonThread]) -> list[PythonThread]:
    joined = {frame.local("self") for frame in waits.waiting_part(main) if frame.function == "join"} - {None}
    pooled = _waits_for_a_pool(main)
    return [
        thread
        for thread in others
        if thread.frames
        and (thread.frames[-1].local("self") in joined or (pooled and _runs_a_task(thread.frames)))
    ]


def _runs_a_task(frames: Sequence[Frame]) -> bool:
    in_pool = ("futures/thread.py", "multiprocessing/pool.py")
    busy = waits.without_waiting(frames)
    return not busy[0].filename.endswith((*in_pool, "threading.py")) and any(
        frame.filename.endswith(in_pool) for frame in busy
    )


def digest(process: Process, stacks: Iterable[Sequence[Frame]]) -> str:
    """Keyed with addresses that are in no record, so that a short secret cannot be guessed from it."""
    key = os.fsencode(process.read("auxv"))
    text = repr([[(frame.filename, frame.line, frame.locals) for frame in stack] for stack in stacks])
    return hashlib.blake2b(key + text.encode(), digest_size=5).hexdigest()


def has_failed(frames: Sequence[Frame]) -> bool:
    """A `multiprocessing` child keeps its status in a local while it joins its threads."""
    statuses = (
        frame.local("exitcode") for frame in frames if frame.function == "_bootstrap" and frame.in_library
    )
    return any(status not in (None, "0") for status in statuses)


def waits_for_workers(frames: Sequence[Frame]) -> bool:
    """It has started processes with `multiprocessing`, and joins them."""
    files = ("torch/multiprocessing/spawn.py", "multiprocessing/process.py")
    joins = any(frame.function == "join" and frame.filename.endswith(files) for frame in frames)
    return joins and not waits.is_exiting(frames)


def is_torch_worker(frames: Sequence[Frame]) -> bool:
    return any(frame.filename.endswith("torch/multiprocessing/spawn.py") for frame in frames)


def argument(frames: Sequence[Frame], *names: str) -> int | None:
    """The outermost argument with one of these names, if it is a plain number."""
    for frame in reversed(frames):
        for local in frame.locals or ():
            if local.arg and local.name in names and (local.repr or "").isdecimal():
                return int(local.repr or "")
    return None
