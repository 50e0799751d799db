"""The job's parent: it adopts every orphan of the job, and ends them all when the guard is gone.

It runs as a script without site-packages, so that it is small and quick, and outside the guard's
process group, so that a KILL to that group does not take it along.
"""

import contextlib
import ctypes
import marshal
import os
import resource
import select
import signal
import sys
import time

_PR_SET_PDEATHSIG = 1
_PR_SET_CHILD_SUBREAPER = 36
_LAST_GRACE = 1.0


def _become_job(
    order: tuple[list[str], dict[str, str], int, int | None], prctl: "ctypes._NamedFuncPointer"
) -> None:
    argv, environ, group, open_files = order
    os.setpgid(0, group)  # in the guard's group, it can read the terminal and gets Ctrl-C and Ctrl-Z
    prctl(_PR_SET_PDEATHSIG, signal.SIGTERM, 0, 0, 0)
    for ignored_by_python in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(ignored_by_python, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    if open_files:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(open_files, hard), hard))
    os.environ.clear()
    os.environ.update(environ)
    # libc's execvp, as in a shell, also runs a script that has no #! line.
    words = (ctypes.c_char_p * (len(argv) + 1))(*map(os.fsencode, argv), None)
    ctypes.CDLL(None, use_errno=True).execvp(words[0], words)
    raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))


def _children() -> list[int]:
    found = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        with contextlib.suppress(OSError, IndexError), open(f"/proc/{name}/stat", "rb") as stat:
            if int(stat.read().rpartition(b")")[2].split()[1]) == os.getpid():
                found.append(int(name))
    return found


def _report(channel: int, word: str, number: int) -> None:
    with contextlib.suppress(OSError):
        os.write(channel, f"{word} {number}\n".encode())


def _reap(job: int, channel: int) -> bool:
    """Whether any child is left."""
    try:
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            if ended[0] == job:
                code = os.waitstatus_to_exitcode(ended[1])
                _report(channel, "exited", code if code >= 0 else 128 - code)
    except ChildProcessError:
        return False
    return True


def _end_everything(job: int, channel: int) -> None:
    # Only children are signalled: their pids cannot be recycled, and their own children come to us next.
    asked: set[int] = set()
    patient_until = time.monotonic() + _LAST_GRACE
    while _reap(job, channel):
        for child in _children():
            with contextlib.suppress(OSError):
                if time.monotonic() > patient_until:
                    os.kill(child, signal.SIGKILL)
                elif child not in asked:
                    asked.add(child)
                    os.kill(child, signal.SIGTERM)
                    os.kill(child, signal.SIGCONT)
        time.sleep(0.02)


def main(channel: int) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, signal.valid_signals() - {signal.SIGCHLD})
    os.set_inheritable(channel, False)
    with open(channel, "rb", closefd=False) as orders:
        order = marshal.load(orders)
    prctl = ctypes.CDLL(None).prctl
    prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    woken, waker = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(waker, warn_on_full_buffer=False)
    signal.signal(signal.SIGCHLD, lambda *_: None)

    job = os.fork()
    if job == 0:
        try:
            _become_job(order, prctl)
        except OSError as error:
            _report(channel, "unstartable", error.errno or 0)
            os._exit(127 if isinstance(error, FileNotFoundError) else 126)
    _report(channel, "started", job)
    os.closerange(0, 3)

    while _reap(job, channel):
        if channel in select.select([channel, woken], [], [])[0]:
            _end_everything(job, channel)
        else:
            os.read(woken, 4096)


if __name__ == "__main__":
    main(int(sys.argv[1]))
