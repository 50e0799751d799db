"""Runs and measures commands."""

import os
import statistics
import subprocess
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import psutil

from tests.support import Workplace

SILENT = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}


class Cost(NamedTuple):
    wall: float
    cpu: float  # of all its processes
    megabytes: float  # the peak of its largest process


@contextmanager
def workplace():
    with tempfile.TemporaryDirectory(prefix="benchmark-", ignore_cleanup_errors=True) as folder:
        work = Workplace(Path(folder))
        try:
            yield work
        finally:
            work.close()


def start(work, argv, **popen):
    return subprocess.Popen(list(map(str, argv)), **{"cwd": work.path, "env": work.env, **SILENT, **popen})


def cost(work, argv, repeats=1, exit_code=0):
    """Medians. GNU time starts it, since a child's peak memory begins at its parent's."""
    costs = []
    for _ in range(repeats):
        began = time.perf_counter()
        process = start(work, ["time", "-qo", "peak", "-f", "%M", *argv])
        _, status, usage = os.wait4(process.pid, 0)
        wall = time.perf_counter() - began
        process.returncode = os.waitstatus_to_exitcode(status)
        assert process.returncode == exit_code, f"{argv} exited {process.returncode}"
        costs.append((wall, usage.ru_utime + usage.ru_stime, int((work.path / "peak").read_text()) / 1024))
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def core_shares(guards, seconds):
    """In per cent of a core, with the probes that they ran."""

    def spent(guard):
        times = psutil.Process(guard.pid).cpu_times()
        own = time.clock_gettime(~guard.pid << 3 | 2)  # clock_getcpuclockid: finer than /proc's ticks
        return own + times.children_user + times.children_system

    before = list(map(spent, guards))
    time.sleep(seconds)
    assert all(guard.poll() is None for guard in guards)
    return [100 * (spent(guard) - then) / seconds for guard, then in zip(guards, before, strict=True)]


def megabytes(guard):
    return psutil.Process(guard.pid).memory_info().rss / 2**20


def table(*rows):
    header, *body = (f"| {' | '.join(map(str, row))} |" for row in rows)
    return "\n".join([header, "|" + "---|" * len(rows[0]), *body])


def holds(condition):
    return "yes" if condition else "**no**"
