"""The process in which a GuardedFunction runs. It is apart from submitit's glue, which is slow to import."""

import os
import pickle
import signal
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import cloudpickle

from guarded_run.records.files import replace_file

CALL_VARIABLE = "SUBMITIT_GUARDED_CALL"
_GUARD_DECIDES_WITHIN = 10.0


class Saving(NamedTuple):
    """How a submitit checkpointable carries its state across a requeue."""

    state: Path
    number: signal.Signals
    is_saver: bool  # as in submitit, task 0 saves and all tasks load


def checkpoint_method(fn: object) -> Callable[..., Any] | None:
    return getattr(fn, "__submitit_checkpoint__", None) or getattr(fn, "checkpoint", None)


def _save_when_asked(saving: Saving, fn: object, args: Any, kwargs: Any) -> None:
    own_pid, checkpoint = os.getpid(), checkpoint_method(fn)

    # submitit's contract is that `checkpoint` interrupts the function, so this handler has to do the work.
    def save(*_: object) -> None:
        if saving.is_saver and checkpoint and os.getpid() == own_pid:
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            signal.signal(saving.number, signal.SIG_IGN)
            delayed = checkpoint(*args, **kwargs)
            call = delayed and (delayed.function, delayed.args, delayed.kwargs)
            replace_file(saving.state, cloudpickle.dumps(call), durable=True)
            sys.exit(0)

    def await_request(*_: object) -> None:
        """A preemption's TERM comes at once, before the guard knows whether to ask for a checkpoint."""
        if os.getpid() == own_pid:
            time.sleep(_GUARD_DECIDES_WITHIN)
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.raise_signal(signal.SIGTERM)

    signal.signal(saving.number, save)
    signal.signal(signal.SIGTERM, await_request)


def main() -> None:
    with open(os.environ.pop(CALL_VARIABLE), "rb") as file:
        sys.path[:], returned, saving = pickle.load(file)
        has_state = saving and saving.state.exists()
        call = pickle.loads(saving.state.read_bytes()) if has_state else pickle.load(file)
    if call is None:
        raise RuntimeError("the function's checkpoint() returned None, so it is not run again")
    fn, args, kwargs = call
    if saving:
        _save_when_asked(saving, fn, args, kwargs)
    Path(returned).write_bytes(b"")
    result = cloudpickle.dumps(fn(*args, **kwargs))
    Path(returned).write_bytes(result)


if __name__ == "__main__":
    main()
