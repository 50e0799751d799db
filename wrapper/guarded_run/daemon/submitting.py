"""Submits a job script for the first time, and registers it."""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from guarded_run.daemon.receipts import Receipts
from guarded_run.daemon.registry import Entry, Registry, Ticket
from guarded_run.daemon.sites import QUEUES, Site
from guarded_run.errors import UsageError
from guarded_run.locations import RUNS_FOLDER
from guarded_run.schedulers.bad_nodes import BadNodes
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.queue import Order, Queue, Submission

_SIGNS = {"slurm": r"^#SBATCH\b", "pbs": r"^#PBS\b", "htcondor": r"(?i)\A(?!#!)(?s:.*)^[ \t]*queue\b"}
# A job that is submitted from inside another must not take itself for a part of that one.
_OF_THIS_JOB = re.compile(
    r"SLURMD?_(?!CONF|JWT|TIME_FORMAT)\w+|SRUN_DEBUG|PBS_(?!CONF|DEFAULT|SERVER|EXEC|DPREFIX)\w+"
    r"|GUARDED_RUN_(ATTEMPT|DEADLINE|DIR|TAG|AFTER|CONTINUES|MAILBOX|TICKET)"
)


class Submitted(NamedTuple):
    order: Order
    batch: str | None = None  # None after a dry run
    remarks: str = ""  # the scheduler's own


def scheduler_for(submission: Submission) -> str:
    """By the script's directives, and else by what is installed."""
    text, path = submission.text(), submission.environ.get("PATH")
    written_for = [name for name, sign in _SIGNS.items() if re.search(sign, text, re.MULTILINE)]
    candidates = written_for or ["slurm", "pbs"]
    installed = [name for name in candidates if shutil.which(QUEUES[name]({}).program, path=path)]
    if not (installed or written_for):
        raise UsageError(
            f"{submission.script} has no #SBATCH, #PBS or queue line, and no sbatch or qsub is on PATH"
        )
    return (installed or written_for)[0]  # Slurm sites often have a qsub that calls sbatch


def own_environment(environ: Mapping[str, str]) -> dict[str, str]:
    in_job = "SLURM_JOB_ID" in environ or "PBS_JOBID" in environ
    return {name: value for name, value in environ.items() if not (in_job and _OF_THIS_JOB.fullmatch(name))}


def submit(submission: Submission, queue: Queue, *, dry_run: bool = False) -> Submitted:
    registry = Registry()
    name = f"{time.strftime('%Y%m%d-%H%M%S')}-{os.urandom(4).hex()}"
    # Not in the home folder, which compute nodes may be unable to write to.
    mailbox = Path(submission.cwd, RUNS_FOLDER, ".submitted", name)
    submission = replace(submission, mailbox=str(mailbox))
    submitted = None
    try:
        site = Site.of(queue, submission.environ)
        mailbox.parent.mkdir(parents=True, exist_ok=True)
        (mailbox.parent / ".gitignore").write_text("*\n")
        mailbox.mkdir(mode=0o700)
        order = queue.first(submission, name, BadNodes(queue.cluster()).current())
        if dry_run:
            return Submitted(order)
        registry.keep(name, submission)
        entry = Entry(
            name=name,
            site=site,
            mailbox=submission.mailbox,
            fingerprint=_fingerprint(submission),
            submitted_at=time.time(),
            tickets=[],
        )
        receipt = Receipts(registry.folder(name), name, queue).send(0, order, submission)
        if receipt.batch is None:
            raise UsageError(receipt.complaint or f"{queue.program} printed no job id; look in the queue")
        submitted = Submitted(order, receipt.batch, receipt.complaint)
        registry.save(replace(entry, tickets=[Ticket(token=name, batches=[receipt.batch])]))
    except SchedulerError as error:
        raise UsageError(str(error)) from None
    except OSError as error:
        trouble = f"cannot write {error.filename or registry.path}: {error.strerror}"
        if submitted is None:
            raise UsageError(f"{trouble}; nothing was submitted") from None
        return submitted._replace(remarks=f"{trouble}; the daemon will not look after the job")
    finally:
        if submitted is None:
            shutil.rmtree(mailbox, ignore_errors=True)
            shutil.rmtree(registry.folder(name), ignore_errors=True)
    return submitted


def _fingerprint(submission: Submission) -> str:
    """Without the options: a job that is submitted again by hand often gets more memory or time."""
    script = os.path.abspath(os.path.join(submission.cwd, submission.script))
    return hashlib.sha256(repr((submission.cwd, script, submission.arguments)).encode()).hexdigest()[:16]
