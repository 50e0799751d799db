"""guarded-run check [--json] (SCRIPT | -- COMMAND...)"""

import argparse
import os
import stat
import sys
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple, TextIO

import msgspec
from msgspec.structs import replace

from guarded_run.cli.options import add_settings, settings_from
from guarded_run.cli.terminal import painter
from guarded_run.commands.checks.everything import check
from guarded_run.commands.checks.findings import Finding
from guarded_run.commands.checks.job_files import Request, read_job_file
from guarded_run.commands.command import Reading, read_command
from guarded_run.errors import UsageError
from guarded_run.probing.gpus import inventory
from guarded_run.probing.machine import FILES, LARGEST_FILE
from guarded_run.records.redaction import Redactor, inert
from guarded_run.settings import Settings
from guarded_run.supervisor.outlook import Outlook
from guarded_run.supervisor.preflight import this_machine

EXAMPLES = """\
  guarded-run check train.sbatch
  guarded-run check --json -- torchrun --nproc-per-node 8 train.py

Nothing is run. The exit code is 1 if there is an error, and 0 if there are only warnings."""

_LONGEST_MESSAGE = 400
_MOST_FINDINGS = 100
_STYLES = {"error": "red", "warning": "yellow"}


class Report(NamedTuple):
    findings: list[Finding]  # redacted, with the errors first
    outlook: Outlook
    redactor: Redactor


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "guarded-run check [OPTIONS] (SCRIPT | -- COMMAND...)"
    parser.add_argument("--json", action="store_true", help="print the findings as JSON")
    add_settings(parser, "resumable", "walltime")
    parser.add_argument(
        "target",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="a shell script or an HTCondor submit file; - is standard input",
    )
    parser.set_defaults(reparse=parser.parse_args)


def run(arguments: argparse.Namespace) -> int:
    target = arguments.target
    is_command = target[:1] == ["--"]
    if not is_command and target[1:]:
        arguments = arguments.reparse(target[1:], arguments)  # options may follow the script
    if not target[is_command:] or (not is_command and target[1:] and arguments.target):
        raise UsageError(
            "give one job script, or a command after --, as in 'guarded-run check -- COMMAND...'"
        )
    settings = settings_from(arguments)

    report = check_command(target[1:], settings) if is_command else check_script(target[0], settings)
    detected = report.redactor.data(report.outlook.detected())
    if arguments.json:
        print(msgspec.json.encode({"findings": report.findings, "detected": detected}).decode())
    else:
        paint = painter()
        print_findings(report.findings, sys.stdout)
        print("" if report.findings else paint("No mistakes found.\n", "green"))
        for name, value in detected.items():
            print(paint(f"{name.replace('_', ' '):<14}", "dim") + _one_line(value))
    return int(any(finding.severity == "error" for finding in report.findings))


def check_script(path: str, settings: Settings) -> Report:
    request, reading, findings = read_job_file(_read_script(path), path, os.environ, FILES)
    return _report(reading, request, settings, findings, runs_here=False)


def check_command(argv: Sequence[str], settings: Settings, *, submitted: bool = False) -> Report:
    """`submitted`: it will run on a scheduler's node, so this machine's GPUs, ports and disk do not count."""
    request = Request(scheduler="any" if submitted else None)
    return _report(read_command(argv, os.environ, FILES), request, settings, [], runs_here=not submitted)


def print_findings(findings: Sequence[Finding], stream: TextIO) -> None:
    paint = painter(stream)
    for finding in findings:
        print(
            finding.where + paint(finding.severity, _STYLES[finding.severity]) + f": {finding.message}",
            file=stream,
        )


def _report(
    reading: Reading, request: Request, settings: Settings, findings: list[Finding], *, runs_here: bool
) -> Report:
    submitted = request.scheduler is not None
    machine = replace(
        this_machine(_count_gpus), runs_here=runs_here, submitted=submitted, requested_gpus=request.gpus
    )
    outlook, redactor = Outlook(reading, request, settings), _redactor(reading)
    found = sorted([*findings, *check(reading, machine), *outlook.findings()], key=lambda one: one.severity)
    safe = [
        replace(
            one,
            message=_one_line(redactor.data(one.message)),
            file=one.file and _one_line(redactor.data(one.file)),
        )
        for one in found[:_MOST_FINDINGS]
    ]
    return Report(safe, outlook, redactor)


@cache
def _count_gpus() -> int | None:
    found = inventory()
    return found.count if found else None


def _read_script(path: str) -> str:
    try:
        if path != "-" and stat.S_ISDIR(os.stat(path).st_mode):
            raise UsageError(f"{path} is a folder; give a job script, or a command after --")
        with open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-") as file:
            data = file.read(LARGEST_FILE + 1)
    except OSError as error:
        raise UsageError(f"{path}: {error.strerror}; give a job script, or a command after --") from None
    if len(data) > LARGEST_FILE:
        raise UsageError(f"{path} is larger than {LARGEST_FILE >> 10} KiB, the most that check reads")
    if not data.strip():
        raise UsageError(f"{path} is empty; give a job script, or a command after --")
    if b"\0" in data:
        raise UsageError(f"{path} holds NUL bytes, so it is binary or UTF-16; save the script as UTF-8")
    if path.endswith(".py") or (b"python" in data.partition(b"\n")[0][:200] and data.startswith(b"#!")):
        raise UsageError(f"{path} is Python, not a shell script; try 'guarded-run check -- python {path}'")
    return data.decode(errors="replace")


def _redactor(reading: Reading) -> Redactor:
    """It must know the script's own secrets, too."""
    jobs = reading.jobs[:_MOST_FINDINGS]
    variables = {name: value for job in jobs for name, value in job.context.variables.items()}
    return Redactor([word.text for job in jobs for word in job.words], {**os.environ, **variables})


def _one_line(text: str) -> str:
    line = " ".join(inert(text).split())
    return line if len(line) <= _LONGEST_MESSAGE else f"{line[:_LONGEST_MESSAGE]}..."
