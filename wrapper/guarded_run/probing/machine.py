"""What checks and corrections need to know of this machine and of the user's files."""

import errno
import os
import re
import resource
import shutil
import socket
import stat

from guarded_run.commands.command import Files

LARGEST_FILE = 256 * 1024  # a larger script or configuration is left unread
_MOST_OPEN_FILES = 1 << 20  # some programs loop over every possible descriptor
_PORTS = range(20000, 29000)  # below the kernel's ephemeral range, and PyTorch's usual ports


def read_text(path: str) -> str | None:
    """Only a regular file: reading a pipe would take what is meant for the job."""
    try:
        status = os.stat(path)
        if (
            not stat.S_ISREG(status.st_mode)
            or status.st_size > LARGEST_FILE
            or path.startswith(("/dev/std", "/dev/fd"))
        ):
            return None
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return file.read(LARGEST_FILE)
    except (OSError, ValueError):
        return None


def _shell_script(path: str) -> str | None:
    text = read_text(path)
    is_shell = text and re.match(r"#!.*\b(?:ba|da|z|k)?sh\b", text)
    return text if is_shell or path.endswith(".sh") else None


def _real_program(name: str) -> str | None:
    path = shutil.which(name) if "\0" not in name else None
    return os.path.realpath(path) if path else None


FILES = Files(text=read_text, script=_shell_script, real_program=_real_program)


def is_port_taken(port: int) -> bool:
    """Binds as a rendezvous server would, and connects to nothing."""
    dual = socket.has_dualstack_ipv6()
    try:
        with socket.socket(socket.AF_INET6 if dual else socket.AF_INET) as probe:
            probe.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            if dual:
                probe.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            probe.bind(("", port))
    except OverflowError:
        return False
    except OSError as error:
        return error.errno == errno.EADDRINUSE
    return False


def free_port() -> int | None:
    """A random one, so that jobs which failed together do not meet again."""
    candidates = (_PORTS[int.from_bytes(os.urandom(4)) % len(_PORTS)] for _ in range(50))
    return next((port for port in candidates if not is_port_taken(port)), None)


def free_bytes(path: str) -> int | None:
    """Where `path` is, or would be made."""
    folder = os.path.abspath(path)
    while not os.path.exists(folder):
        folder = os.path.dirname(folder)
    try:
        usage = shutil.disk_usage(folder)
    except OSError:
        return None
    return usage.free if usage.total else None


def open_files_limits() -> tuple[int, int]:
    soft, hard = (
        _MOST_OPEN_FILES if limit < 0 else limit for limit in resource.getrlimit(resource.RLIMIT_NOFILE)
    )
    return soft, min(hard, _MOST_OPEN_FILES)
