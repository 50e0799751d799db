"""Python stacks, read by py-spy from outside without pausing the process."""

import os
import re
import shutil
import subprocess
import sysconfig

import msgspec
from msgspec import Struct

_LIBRARY = re.compile(r"/(site|dist)-packages/|/lib(64)?/(python|pypy)\d[^/]*/|^<frozen |/sitecustomize\.py$")
_REFUSED = (b"Permission Denied", b"Permission denied", b"Operation not permitted", b"elevated permissions")

NO_ACCESS = "no permission to read its stack"
NO_INTERPRETER = "no Python interpreter was found in it"
UNREADABLE = "its stack could not be read"


class Local(Struct, frozen=True):
    name: str
    arg: bool = False
    repr: str | None = None


class Frame(Struct, frozen=True):
    name: str
    filename: str
    line: int
    short_filename: str | None = None
    locals: tuple[Local, ...] | None = None  # these hold secrets: hash them, and never record them

    @property
    def function(self) -> str:
        """Without the class, which py-spy gives only for Python 3.11 and newer."""
        return self.name.rpartition(".")[2]

    @property
    def in_library(self) -> bool:
        return bool(_LIBRARY.search(self.filename))

    def local(self, name: str) -> str | None:
        return next((local.repr for local in self.locals or () if local.name == name), None)

    def __str__(self) -> str:
        return f"{self.name} ({self.short_filename or self.filename}:{self.line})"


class PythonThread(Struct, frozen=True):
    frames: tuple[Frame, ...]  # innermost first
    thread_name: str | None = None
    os_thread_id: int | None = None  # not known before Python 3.11


def _find_program() -> str:
    folders = [sysconfig.get_path("scripts"), sysconfig.get_path("scripts", "posix_user")]
    folders.append(os.path.join(__file__, *[os.pardir] * 3, "bin"))  # pip install --target
    path = os.pathsep.join([*map(os.path.normpath, folders), *os.get_exec_path()])
    return shutil.which("py-spy", path=path) or "py-spy"


_PROGRAM = _find_program()  # now, since sysconfig is not safe to start from several threads


def dump(pid: int, timeout: float) -> list[PythonThread] | str:
    """The threads with the main one first, or why there are none."""
    # A running process can change under the reader, most of all its locals.
    for options in (["--locals"], ["--locals"], []):
        command = [_PROGRAM, "dump", "--nonblocking", "--json", "--pid", str(pid), *options]
        try:
            done = subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, timeout=timeout, env={}
            )
        except subprocess.TimeoutExpired:
            return UNREADABLE
        except OSError as error:
            return f"py-spy did not start: {error.strerror}"
        if any(message in done.stderr for message in _REFUSED):
            return NO_ACCESS
        if b"Failed to find a python interpreter" in done.stderr:
            return NO_INTERPRETER
        try:
            threads = msgspec.json.decode(done.stdout, type=list[PythonThread])
        except msgspec.DecodeError:
            continue
        threads.reverse()  # the oldest is listed last
        return sorted(threads, key=lambda each: (each.os_thread_id != pid, each.thread_name != "MainThread"))
    return UNREADABLE
