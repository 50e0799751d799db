"""What the job's source says about a frame: its line, and whether the loop around it does anything.

A stack cannot tell `while not done: pass` from a loop around a matrix product, and py-spy does not
show a module's variables, so a loop at the top level of a script seems never to move.
"""

import ast
import os
import re
import stat
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import NamedTuple

from guarded_run.judging.samples import LoopKind
from guarded_run.probing.processes import Process
from guarded_run.probing.pyspy import Frame

_LARGEST = 1 << 20
_CLOCK = re.compile(r"time|monotonic|perf_counter|(utc)?now")
# Calls that ask whether something has happened, wait for it, or say so.
_IDLE_CALL = re.compile(
    r"sleep|wait|acquire|release|locked|poll|empty|full|qsize|get(_nowait)?|done|ready|query|[Tt]est|[Ii]probe"
    r"|is_?(set|alive|completed|file|dir)|exists|access|stat|getsize|listdir|glob|open|strip|(sched_)?yield"
    r"|print|flush|debug|info|warning|len|bool|int|float|str|getattr|hasattr|join|Path|all|any|range|read_text"
)


class Loop(NamedTuple):
    first_line: int
    last_line: int
    kind: LoopKind


class Source:
    def __init__(self, text: bytes) -> None:
        self._text = text
        self._lines = text.splitlines()
        self._loops: list[Loop] | None = None

    def line(self, number: int) -> str:
        return self._lines[number - 1].decode(errors="replace") if 0 < number <= len(self._lines) else ""

    def loop_around(self, number: int) -> Loop | None:
        if self._loops is None:
            self._loops = list(_loops(self._text))
        around = (loop for loop in self._loops if loop.first_line <= number <= loop.last_line)
        return max(around, key=lambda loop: loop.first_line, default=None)


def source_of(frame: Frame, process: Process) -> Source:
    if frame.filename == "<string>" and "-c" in process.argv[:-1]:
        return _typed(process.argv[process.argv.index("-c") + 1])
    return _saved(os.path.join(process.link("cwd"), frame.filename))


@lru_cache(4)
def _typed(code: str) -> Source:
    return Source(os.fsencode(code))


@lru_cache(32)
def _saved(path: str) -> Source:
    try:
        with open(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as file:
            status = os.fstat(file.fileno())
            return Source(file.read() if stat.S_ISREG(status.st_mode) and status.st_size <= _LARGEST else b"")
    except (OSError, ValueError):
        return Source(b"")


def forget() -> None:
    """The next attempt may run edited files."""
    _saved.cache_clear()


def enclosing_loop(frames: Sequence[Frame], process: Process) -> tuple[int, Loop] | None:
    """The innermost loop of the job's own code, with the index of its frame."""
    for index, frame in enumerate(frames):
        if not frame.in_library and (loop := source_of(frame, process).loop_around(frame.line)):
            return index, loop
    return None


def _loops(text: bytes) -> Iterator[Loop]:
    try:
        with warnings.catch_warnings(action="ignore"):
            tree = ast.parse(text)
    except (SyntaxError, ValueError, RecursionError, MemoryError):  # the job's Python may be newer than ours
        return
    functions = [node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef | ast.AsyncFunctionDef)]
    in_functions = {node for function in functions for node in ast.walk(function)}
    busy = {
        function.name
        for function in functions
        if not all(_only_waits(each, set(), set()) for each in function.body)
    }
    idle = {function.name for function in functions} - busy
    for node in ast.walk(tree):
        if isinstance(node, ast.While | ast.For):
            kind: LoopKind = None
            if isinstance(node, ast.While) and _runs_for_a_time(node):
                kind = "advancing"
            elif isinstance(node, ast.While) and _only_waits(node, idle, busy):
                kind = "waiting"
            elif node not in in_functions and _holds(node, ast.For, ast.AugAssign):
                kind = "advancing"
            yield Loop(node.lineno, node.end_lineno or node.lineno, kind)


def _holds(tree: ast.AST, *kinds: type[ast.AST]) -> bool:
    return any(isinstance(node, kinds) for node in ast.walk(tree))


def _runs_for_a_time(loop: ast.While) -> bool:
    """One with another way out is a wait with a time-out."""
    timed = isinstance(loop.test, ast.Compare) and _reads_clock(loop.test)
    return timed and not _holds(loop, ast.Break, ast.Return)


def _called(call: ast.Call) -> str:
    return getattr(call.func, "attr", None) or getattr(call.func, "id", "")


def _reads_clock(tree: ast.AST) -> bool:
    return any(isinstance(node, ast.Call) and _CLOCK.fullmatch(_called(node)) for node in ast.walk(tree))


def _only_waits(tree: ast.AST, idle: set[str], busy: set[str]) -> bool:
    """`idle` and `busy` name the file's own functions."""
    for node in ast.walk(tree):
        if isinstance(node, ast.Call):
            name = _called(node)
            known = name in idle or _IDLE_CALL.fullmatch(name) or _CLOCK.fullmatch(name)
            reads_it_all = name == "read" and not node.args
            from_module = ast.unparse(node.func).startswith(("time.", "os."))
            if (name in busy and not from_module) or not (known or reads_it_all):
                return False
        elif isinstance(node, ast.BinOp) and not _is_trifling(node):
            return False
    return not _holds(tree, ast.For, ast.AugAssign, ast.Yield, ast.YieldFrom, ast.Await)


def _is_trifling(operation: ast.BinOp) -> bool:
    """Arithmetic on times, constants or paths. Any other could be on tensors."""
    sides = (operation.left, operation.right)
    on_text = any(
        isinstance(side, ast.JoinedStr) or isinstance(getattr(side, "value", 0), str) for side in sides
    )
    return on_text or _reads_clock(operation) or all(isinstance(side, ast.Constant) for side in sides)
