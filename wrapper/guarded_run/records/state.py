"""What a run needs in order to go on in another process. Owner-only: the command may hold secrets."""

import json  # unlike msgspec, it keeps arguments that are not UTF-8

import msgspec
from msgspec import Struct, field

from guarded_run.commands.launch import LaunchHistory
from guarded_run.judging.verdicts import Learned
from guarded_run.records.files import replace_file
from guarded_run.records.folder import RunFolder
from guarded_run.settings import Settings


class RunState(Struct, kw_only=True):
    format: int = 1
    command: list[str]
    cwd: str = ""
    settings: Settings = field(default_factory=Settings)  # without the notification addresses
    history: LaunchHistory = field(default_factory=LaunchHistory)
    learned: Learned = field(default_factory=Learned)
    series: str = ""  # the first folder of the job script's guarded commands
    job_id: str | None = None
    job_restarts: int = 0
    requeue_refused: bool = False  # a requeue was due, but could not be made from inside the job

    def save(self, folder: RunFolder) -> None:
        replace_file(folder.state, json.dumps(msgspec.to_builtins(self)).encode())

    @classmethod
    def load(cls, folder: RunFolder) -> "RunState | None":
        """None if it is missing or damaged."""
        try:
            return msgspec.convert(json.loads(folder.state.read_bytes()), cls)
        except (OSError, ValueError, RecursionError, msgspec.ValidationError):
            return None
