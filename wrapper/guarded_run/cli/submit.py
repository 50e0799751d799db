"""`guarded-run submit`: checks a job script, submits it ready for requeueing, and registers it."""

import argparse
import os
import shlex
import stat
import sys

from guarded_run.cli.check import check_script, print_findings
from guarded_run.daemon.sites import QUEUES
from guarded_run.daemon.submitting import own_environment, scheduler_for, submit
from guarded_run.errors import UsageError
from guarded_run.records.redaction import Redactor, inert
from guarded_run.schedulers.queue import Submission
from guarded_run.settings_sources import load_settings

EXAMPLES = """\
  guarded-run submit train.sbatch
  guarded-run submit train.sbatch config.yaml -- --time=4:00:00 --partition=gpu
  guarded-run submit train.pbs -- -l walltime=04:00:00 -v SEED=3
  guarded-run submit --dry-run train.sub"""

_LARGEST_SCRIPT = 4 << 20  # Slurm's own limit
_OWN_OPTIONS = ("--no-check", "--scheduler", "--dry-run")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [OPTIONS] SCRIPT [ARGUMENT...] [-- SCHEDULER_OPTION...]"
    parser.add_argument("--scheduler", choices=QUEUES, help="default: the one that the script is written for")
    parser.add_argument("--no-check", action="store_true", help="submit without running `check`")
    parser.add_argument("--dry-run", action="store_true", help="print the command, and submit nothing")
    parser.add_argument(
        "words", nargs=argparse.REMAINDER, metavar="SCRIPT", help="a job script, or HTCondor's submit file"
    )


def run(arguments: argparse.Namespace) -> int:
    submission = _submission(arguments.words)
    queue = QUEUES[arguments.scheduler or scheduler_for(submission)](submission.environ)
    if not arguments.no_check and not _passes_check(submission.script):
        print("guarded-run: not submitted; correct the error, or pass --no-check", file=sys.stderr)
        return 1
    done = submit(submission, queue, dry_run=arguments.dry_run)
    redactor = Redactor(done.order.argv, os.environ)
    for line in filter(None, (*done.order.notes, done.remarks)):
        print(f"guarded-run: {inert(redactor.text(line))}", file=sys.stderr)
    print(done.batch or inert(shlex.join(redactor.command(done.order.argv))))
    return 0


def _submission(words: list[str]) -> Submission:
    split = words.index("--") if "--" in words else len(words)
    if split == 0:
        raise UsageError("name a job script; see 'guarded-run submit --help'")
    script, *rest = words[:split]
    if misplaced := next((word for word in rest if word.partition("=")[0] in _OWN_OPTIONS), None):
        raise UsageError(f"put {misplaced} before the script's name; after it, it would go to the script")
    try:
        status = os.stat(script)
        if not stat.S_ISREG(status.st_mode):
            raise UsageError(f"{script} is not a file; a job can only be submitted again from a file")
        if status.st_size > _LARGEST_SCRIPT:
            raise UsageError(f"{script} is too large for a job script; the limit is 4 MiB")
        submission = Submission(
            script=script,
            arguments=tuple(rest),
            options=tuple(words[split + 1 :]),
            cwd=os.getcwd(),
            environ=own_environment(os.environ),
        )
        if "\0" in submission.text():
            raise UsageError(f"{script} is not UTF-8 text; save it as UTF-8")
    except OSError as error:
        raise UsageError(f"{script}: {error.strerror}") from None
    return submission


def _passes_check(script: str) -> bool:
    findings = check_script(script, load_settings()).findings
    print_findings(findings, sys.stderr)
    return not any(finding.severity == "error" for finding in findings)
