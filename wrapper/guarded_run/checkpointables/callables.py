"""What is handed to `executor.submit`."""

import os
import pickle
import signal
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Generic, TypeVar, cast

import cloudpickle
from submitit.helpers import Checkpointable

from guarded_run.api import Word
from guarded_run.checkpointables.task import Options, Task
from guarded_run.errors import UsageError
from guarded_run.summary import Summary
from guarded_run.supervisor import function

Result = TypeVar("Result")


class GuardedCommand(Checkpointable):
    """Supervises `command`, followed by the words given to `submit`. Returns the summary of a success.

    `settings` are those of `guarded_run.run`. `env` adds to the job's environment.
    """

    def __init__(
        self,
        command: Sequence[Word],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Word | None = None,
        config: Word | None = None,
        **settings: object,
    ) -> None:
        if isinstance(command, str) or not isinstance(command, Sequence) or not command:
            raise UsageError('the command must be a list of words, like ["torchrun", "train.py"]')
        self.command = [str(word) for word in command]
        self._options = Options.checked(env, cwd, config, settings)

    def __call__(self, *words: object) -> Summary:
        return Task(self._options).supervise([*self.command, *map(str, words)])


class GuardedFunction(Checkpointable, Generic[Result]):
    """Calls `fn` in a supervised process, with the arguments given to `submit`. Returns what it returns."""

    def __init__(
        self,
        fn: Callable[..., Result],
        *,
        env: Mapping[str, str] | None = None,
        cwd: Word | None = None,
        config: Word | None = None,
        **settings: object,
    ) -> None:
        if not callable(fn):
            raise UsageError(f"GuardedFunction takes a function, not a {type(fn).__name__}")
        self.fn = fn
        self._options = Options.checked(env, cwd, config, settings)

    def __call__(self, *args: Any, **kwargs: Any) -> Result:
        task = Task(self._options)
        saving = None
        if task.job and function.checkpoint_method(self.fn):
            # Not submitit's USR2: Slurm sends that too, at a time of its own.
            number = task.settings.checkpoint_signal or signal.SIGRTMIN
            task.overrides |= {"checkpoint_signal": number.name, "resumable": True}
            state = task.job.paths.folder / f"{task.job.job_id}_checkpoint.pkl"
            saving = function.Saving(state, number, is_saver=task.job.global_rank == 0)

        # A file without a name leaves no arguments behind, however this process ends.
        with tempfile.TemporaryFile() as call, tempfile.TemporaryFile() as returned:
            pickle.dump((sys.path, _path_of(returned.fileno()), saving), call)
            cloudpickle.dump((self.fn, args, kwargs), call)
            call.flush()
            task.environ[function.CALL_VARIABLE] = _path_of(call.fileno())
            name = getattr(self.fn, "__name__", type(self.fn).__name__)
            task.supervise([sys.executable, "-Pm", function.__name__, name])
            if saving:
                saving.state.unlink(missing_ok=True)
            # A script's `main` often ends in sys.exit(0).
            return cast(Result, pickle.load(returned) if os.fstat(returned.fileno()).st_size else None)


def _path_of(fd: int) -> str:
    return f"/proc/{os.getpid()}/fd/{fd}"
