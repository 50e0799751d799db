"""The submitted jobs: a folder for each, owner-only, as an environment may hold secrets.

entry.json        written once by `submit`, and from then on only by the daemon that has the round
submission.json   the script's path, options and environment; read only to submit it again
script/NAME       the script as it was
TOKEN.N.out/.err  what the scheduler said to the Nth try to submit a ticket
"""

import contextlib
import json  # unlike msgspec, it keeps paths and variables that are not UTF-8
import os
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec
from msgspec import Meta, Struct
from msgspec.structs import replace

from guarded_run.daemon.sites import Site
from guarded_run.locations import user_state_dir
from guarded_run.records.files import replace_file
from guarded_run.schedulers.mailbox import Announcement
from guarded_run.schedulers.queue import Job, Order, Submission

FORMAT = 1

_Stored = TypeVar("_Stored")


class Ticket(Struct, kw_only=True):
    """One call of sbatch, qsub or condor_submit, and the jobs that came of it."""

    token: str
    task: str = ""  # of an array: the one that it continues
    follows: Announcement | None = None  # of the guard whose run it continues
    options: tuple[str, ...] | None = None  # in place of the submission's
    decided_at: float = 0.0
    order: Order | None = None  # until the scheduler is known to have it
    retry_at: float | None = None  # a query from then on that does not show its token proves a try lost
    batches: list[str] = []  # the ids; more than one where a PBS job submitted its successor
    ends: dict[str, Job] = {}  # by task: seen, and kept until dealt with, as the scheduler may forget
    settled: dict[str, str] = {}  # by task: the end that was dealt with


class Entry(Struct, kw_only=True):
    format: int = FORMAT
    name: str
    site: Site
    mailbox: str
    fingerprint: str  # equal for the same script, submitted in the same way
    submitted_at: float
    tickets: Annotated[list[Ticket], Meta(min_length=1)]

    def current_tickets(self) -> list[Ticket]:
        """Those that no later one has replaced. The first stands for the other tasks of an array."""
        return [self.tickets[0], *{ticket.task: ticket for ticket in self.tickets[1:]}.values()]

    def ticket_for(self, task: str) -> Ticket:
        return next((ticket for ticket in self.tickets[:0:-1] if ticket.task == task), self.tickets[0])


class Registry:
    """Methods raise OSError, and ValueError for a damaged file."""

    def __init__(self) -> None:
        self.path = user_state_dir() / "jobs"

    def create(self) -> None:
        self.path.mkdir(mode=0o700, parents=True, exist_ok=True)

    def folder(self, name: str) -> Path:
        return self.path / name

    def keep(self, name: str, submission: Submission) -> None:
        """The daemon does not see the folder until it has an entry."""
        self.create()
        for folder in (self.folder(name), self._copy(name, submission).parent):
            folder.mkdir(mode=0o700)
        content = Path(submission.cwd, submission.script).read_bytes()
        replace_file(self._copy(name, submission), content, durable=True)
        _write(self.folder(name) / "submission.json", submission)

    def submission(self, name: str) -> Submission:
        """With the copy of its script, if the user has since changed the file."""
        submission = _read(self.folder(name) / "submission.json", Submission)
        copy = self._copy(name, submission)
        with contextlib.suppress(OSError):
            if Path(submission.cwd, submission.script).read_bytes() == copy.read_bytes():
                return submission
        return replace(submission, script=str(copy))

    def save(self, entry: Entry) -> None:
        _write(self.folder(entry.name) / "entry.json", entry)

    def entries(self, complain: Callable[[str], None]) -> list[Entry]:
        """One that cannot be read is left as it is, and costs no other."""
        entries = []
        for name in sorted(os.listdir(self.path)):
            try:
                entries.append(_read(self.path / name / "entry.json", Entry))
            except (FileNotFoundError, NotADirectoryError):
                continue
            except (OSError, ValueError) as error:
                complain(f"{self.path / name} is passed over: {error}")
        return entries

    def remove(self, name: str, mailbox: str) -> None:
        """The entry goes last, so that a crash leaves no stored environment behind."""
        if Path(mailbox).name == name:
            shutil.rmtree(mailbox, ignore_errors=True)
        (self.folder(name) / "submission.json").unlink(missing_ok=True)
        shutil.rmtree(self.folder(name), ignore_errors=True)

    def _copy(self, name: str, submission: Submission) -> Path:
        return self.folder(name) / "script" / os.path.basename(submission.script)  # it names the job


def _write(path: Path, value: object) -> None:
    replace_file(path, json.dumps(msgspec.to_builtins(value)).encode(), durable=True)


def _read(path: Path, kind: type[_Stored]) -> _Stored:
    try:
        stored = json.loads(path.read_bytes())
    except RecursionError:
        raise ValueError(f"{path.name} is nested too deeply") from None
    if isinstance(stored, dict) and stored.get("format", FORMAT) != FORMAT:
        raise ValueError(f"it has format {stored['format']}; upgrade guarded-run to read it")
    return msgspec.convert(stored, kind)
