"""One guard to a run folder."""

import contextlib
import fcntl
import os

from guarded_run.records.folder import RunFolder


class FolderLock:
    """Held until `release` or the end of the process. Raises BlockingIOError if another holds it."""

    def __init__(self, folder: RunFolder, *, take_over: bool = False) -> None:
        self._path = folder.lock
        if take_over:  # from a guard on a node that the scheduler has given up
            self._path.unlink(missing_ok=True)
        self._fd = os.open(self._path, os.O_RDWR | os.O_CREAT, 0o600)
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            os.close(self._fd)
            raise
        except OSError:  # some cluster file systems have no locks
            pass

    def was_taken_over(self) -> bool:
        with contextlib.suppress(OSError), open(self._path, "rb") as current:
            return os.fstat(current.fileno()).st_ino != os.fstat(self._fd).st_ino
        return False

    def release(self) -> None:
        os.close(self._fd)
