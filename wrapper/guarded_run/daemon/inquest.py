"""Why a job ended without a last word from its guard, read from what it left behind."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from guarded_run.causes import Cause
from guarded_run.commands.outputs import describe
from guarded_run.judging.account import Account
from guarded_run.judging.advice import advice_for
from guarded_run.judging.findings import Diagnosis, Evidence
from guarded_run.planning.attempts import enter_progress
from guarded_run.reading.rules import Rulebook
from guarded_run.records.recorder import Recorder
from guarded_run.schedulers.mailbox import Announcement
from guarded_run.schedulers.queue import Job

# Only these can take the guard along. After any other, somebody may have killed it on purpose.
FATAL_TO_GUARD = frozenset(
    {Cause.HOST_OOM, Cause.NODE_FAILURE, Cause.GPU_HARDWARE, Cause.WALLTIME, Cause.PREEMPTED}
)
_CHUNK = 1 << 20
_SCHEDULERS_LINES = 1 << 16


def inquest(recorder: Recorder, job: Job, announcement: Announcement) -> Diagnosis:
    """Also brings the last attempt's progress up to date: the summary may be half a minute behind."""
    state, attempt = recorder.state, recorder.summary.attempts[-1]
    rulebook = Rulebook.load(state.settings.rules, state.settings.progress)
    account = Account(rulebook, describe(state.command, {}).layout)
    for part in recorder.folder.output_parts(attempt.number):
        for chunk in _chunks(part):
            account.feed(part, chunk, 0.0)
    account.settle(60.0)
    if (account.progress.step or 0) > (attempt.last_step or 0):
        last_step_at = attempt.last_step_at
        enter_progress(attempt, account.progress, attempt.ended_at or attempt.started_at)
        attempt.last_step_at = last_step_at or attempt.last_step_at
    account.close(60.0)
    found = account.diagnose()
    if job.cause is None and found.cause not in FATAL_TO_GUARD and announcement.log:
        said = _schedulers_word(rulebook, announcement.log, announcement.log_start)
        found = said if said.cause in (*FATAL_TO_GUARD, Cause.CANCELLED) else found
    if job.cause is None and found.cause is not Cause.NONE:
        return found
    cause = job.cause or Cause.UNKNOWN
    return Diagnosis(
        cause=cause,
        headline=f"job {job.id} ended ({job.state}) with no last word from its guard",
        host=job.host if cause is Cause.NODE_FAILURE else None,
        evidence=(
            *(found.evidence if found.cause is cause else ()),
            Evidence(None, f"job {job.id}: {job.state}"),
        ),
        advice=advice_for(cause, found.facts),
        facts=found.facts,
    )


def _schedulers_word(rulebook: Rulebook, log: str, start: int) -> Diagnosis:
    """Its lines do not pass through the guard. What stands before the guard's last line is dealt with."""
    account = Account(rulebook)
    with suppress(OSError):
        tail = next(_chunks(Path(log), max(start, os.path.getsize(log) - _SCHEDULERS_LINES)), b"")
        account.feed(log, re.sub(rb"(?sm)\A.*^guarded-run:[^\n]*", b"", tail), 0.0)
    account.close(0.0)
    return account.diagnose()


def _chunks(path: Path, start: int = 0) -> Iterator[bytes]:
    with suppress(FileNotFoundError), path.open("rb") as file:
        file.seek(start)
        yield from iter(lambda: file.read(_CHUNK), b"")
