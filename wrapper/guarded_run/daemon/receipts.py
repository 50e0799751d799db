"""Runs an order so that what came of it can be learned even if this process is killed meanwhile.

The scheduler's command prints straight into a file, and holds that file's lock for as long as it lives.
"""

import contextlib
import fcntl
import os
import subprocess
from pathlib import Path
from typing import NamedTuple

from guarded_run.schedulers.queue import Order, Queue, Submission

_TIMEOUT = 180.0


class Receipt(NamedTuple):
    batch: str | None = None
    in_flight: bool = False
    complaint: str = ""


class Receipts:
    def __init__(self, folder: Path, token: str, queue: Queue) -> None:
        self._folder, self._token, self._queue = folder, token, queue

    def read(self) -> list[Receipt]:
        """One for each try so far."""
        receipts: list[Receipt] = []
        while self._path(len(receipts), "out").exists():
            receipts.append(self._read(len(receipts)))
        return receipts

    def send(self, number: int, order: Order, submission: Submission) -> Receipt:
        """Raises FileExistsError if another process has made this try, which holds even without locks."""
        with (
            open(self._path(number, "out"), "xb") as out,
            open(self._path(number, "err"), "wb", buffering=0) as err,
        ):
            with contextlib.suppress(OSError):
                fcntl.flock(out, fcntl.LOCK_EX)
            try:
                code = subprocess.run(
                    order.argv,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    env=submission.environ | order.variables,
                    cwd=submission.cwd,
                    timeout=_TIMEOUT,
                    start_new_session=True,
                ).returncode
            except (OSError, subprocess.TimeoutExpired) as error:
                code, why = 1, error if isinstance(error, OSError) else f"no answer in {_TIMEOUT:g}s"
                err.write(os.fsencode(f"{order.argv[0]}: {why}\n"))
        receipt = self._read(number)
        if code == 0:
            return receipt._replace(batch=order.batch or receipt.batch)
        return receipt._replace(complaint=receipt.complaint or f"{order.argv[0]} ended with exit code {code}")

    def _read(self, number: int) -> Receipt:
        in_flight, complaint = False, ""
        with self._path(number, "out").open("rb") as out:
            try:
                fcntl.flock(out, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except OSError as error:
                in_flight = isinstance(error, BlockingIOError)
            batch = self._queue.batch_in(os.fsdecode(out.read()))
        with contextlib.suppress(FileNotFoundError):
            complaint = " ".join(os.fsdecode(self._path(number, "err").read_bytes()).split())
        return Receipt(batch, in_flight, complaint)

    def _path(self, number: int, stream: str) -> Path:
        return self._folder / f"{self._token}.{number + 1}.{stream}"
