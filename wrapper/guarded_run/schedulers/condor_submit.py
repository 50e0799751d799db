"""The lines that `guarded-run submit` appends to a submit description, on condor_submit's command line."""

import codecs
import os
import re
from collections.abc import Sequence
from pathlib import Path

from guarded_run.errors import EXIT_RUN_AGAIN
from guarded_run.locations import RUNS_FOLDER
from guarded_run.schedulers import mailbox
from guarded_run.schedulers.calls import call
from guarded_run.schedulers.condor_ads import Ad, avoiding
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.queue import Order, Submission

RELEASE_ATTRIBUTE = "GuardedRunRelease"

_VANILLA = 5  # also the container universe
_CHECKPOINT_CODE = 85
_MOST_STARTS = 1000  # for a command that itself keeps exiting with 75


def _described(submission: Submission) -> Ad:
    """The first job's ad, with the file's macros and includes resolved."""
    if Path(submission.cwd, submission.script).read_bytes().startswith(codecs.BOM_UTF8):
        raise SchedulerError(f"{submission.script} has a byte order mark; remove it with dos2unix")
    argv = ["condor_submit", "-dry-run", "-", *submission.options, submission.script, *submission.arguments]
    text = call(argv, env=submission.environ, cwd=submission.cwd, timeout=120)
    return Ad(re.split(r"\nProcId=0\n", text)[0])


def first_order(submission: Submission, bad_nodes: Sequence[str]) -> Order:
    job = _described(submission)
    if job.number("JobUniverse") != _VANILLA:
        raise SchedulerError("only jobs of the vanilla and container universes can be looked after")
    if re.search(r'["\\,\n]', submission.mailbox):
        raise SchedulerError("HTCondor cannot take a folder whose path has a quote, a backslash or a comma")
    policy = f"ExitBySignal =?= true || ExitCode =!= {EXIT_RUN_AGAIN} || NumJobStarts >= {_MOST_STARTS}"
    if own := job.expression("OnExitRemove"):
        policy = f"({policy}) && ({_literal(own)})"
    # `on_exit_remove` would be joined to `max_retries` by "or".
    lines = [f"MY.OnExitRemove = {policy}", "MY.WantIOProxy = true"]
    if job.number("SuccessCheckpointExitCode") is None:
        lines.append(f"checkpoint_exit_code = {_CHECKPOINT_CODE}")
    if bad_nodes:
        lines.append(f"requirements = ($(requirements:true)) && {avoiding(bad_nodes)}")
    notes = _about_wrapper(job)
    if job.text("ShouldTransferFiles") != "NO":
        transfers, more_notes = _transfers(job, submission.mailbox)
        lines, notes = lines + transfers, notes + more_notes
    plumbing = [
        f'MY.{mailbox.CONDOR_ATTRIBUTE} = "{_literal(submission.mailbox)}"',
        f"periodic_release = ($(periodic_release:false)) || {RELEASE_ATTRIBUTE} =?= EnteredCurrentStatus",
    ]
    appended = (word for line in lines + plumbing for word in ("-append", line))
    return Order(
        argv=(
            "condor_submit",
            "-terse",
            *submission.options,
            *appended,
            submission.script,
            *submission.arguments,
        ),
        notes=(*(f"added {line}" for line in lines), *notes),
    )


def _wrapper_script(job: Ad) -> Path | None:
    """The job's executable, if it is a shell script on this machine."""
    path = Path(job.text("Iwd") or "", job.text("Cmd") or "")
    try:
        with path.open("rb") as file:
            return path if re.match(rb"#![^\n]*\b(?:ba|da|k|z)?sh\b", file.read(200)) else None
    except OSError:
        return None


def _transfers(job: Ad, mailbox_path: str) -> tuple[list[str], list[str]]:
    """Unasked, HTCondor saves no folder: neither one of checkpoints nor the run folder."""
    saved, returned = job.files("TransferCheckpoint"), job.files("TransferOutput")
    lines, notes = [], []
    if saved is None:
        lines.append("transfer_checkpoint_files = .")
    for command, listed in (("transfer_checkpoint_files", saved), ("transfer_output_files", returned)):
        if listed and RUNS_FOLDER not in listed:
            lines.append(f"{command} = $({command}), {RUNS_FOLDER}")
    if saved or returned:  # a listed folder must exist, also when the script fails before its guard starts
        empty = os.path.join(mailbox_path, RUNS_FOLDER)
        os.makedirs(empty, mode=0o700, exist_ok=True)
        own = "$(transfer_input_files), " if job.files("TransferInput") else ""
        lines.append(f"transfer_input_files = {own}{_literal(empty)}")
    if job.text("ShouldTransferFiles") == "YES" and job.text("WhenToTransferOutput") == "ON_EXIT":
        # An eviction saves the outputs, and holds the job if one of them is not there yet.
        if {*(saved or ())} - {RUNS_FOLDER} == {*(returned or ())} - {RUNS_FOLDER}:
            lines.append("when_to_transfer_output = ON_EXIT_OR_EVICT")
        if not (saved and lines[-1].endswith("EVICT")):
            notes.append(
                "an eviction takes a folder of checkpoints back to the last checkpoint exit; "
                "to lose nothing, give transfer_checkpoint_files and transfer_output_files the same list"
            )
    return lines, notes


def _about_wrapper(job: Ad) -> list[str]:
    script = _wrapper_script(job)
    text = script.read_text(errors="replace") if script else ""
    if re.search(r"(?m)^[^#]*\bguarded-run ", text) and not re.search(r"\bexec\b.*\bguarded-run ", text):
        return [f"HTCondor signals only {script}, and heeds only its exit code: start the guard with exec"]
    return []


def _literal(text: str) -> str:
    """So that no macro is expanded in it."""
    return text.replace("$", "$(DOLLAR)")
