"""Pipes and line breaks that lose a command's arguments or its exit code, and secrets in plain sight."""

import re
from collections.abc import Iterator, Sequence
from itertools import groupby

from guarded_run.commands.checks.findings import Finding, Machine, Severity, finding
from guarded_run.commands.command import Job
from guarded_run.commands.options import is_override

_TEE_OPTIONS = r"-[aip]+|--(?:append|ignore-interrupts|output-error.*|help|version)?|-"


def check_tee(job: Job, severity: Severity) -> Iterator[Finding]:
    arguments = job.program.words[1:] if job.program.name == "tee" else ()
    files = [word for word in arguments if not word.text.startswith("-")]
    for word in arguments:
        is_option = word.text.startswith("-") and not re.fullmatch(_TEE_OPTIONS, word.text)
        is_log = word in files[:1] or word.text.endswith((".log", ".txt", ".out"))
        if is_option or (is_override(word.text) and not is_log):
            message = (
                f"the pipe swallows an argument: {word.text} comes after | tee, so tee gets it and the "
                "program does not; move the pipe to the end of the command"
            )
            yield finding(severity, "swallowed-argument", message, word)
            return


def check_line_breaks(jobs: Sequence[Job]) -> Iterator[Finding]:
    for is_stray, group in groupby(jobs, _is_stray_argument):
        if is_stray:
            first = next(group).program.words[0]
            message = (
                f"{first.text} starts a new command, so the program does not get it; the line before needs "
                "a backslash at its very end, with no comment or blank line between"
            )
            yield finding("warning", "lost-argument", message, first)


def _is_stray_argument(job: Job) -> bool:
    name = job.program.name
    is_argument = re.match(r"--[A-Za-z]", name) or (is_override(name) and "." in name.partition("=")[0])
    return bool(is_argument and not job.is_python and job.program.words[0].source)


def check_pipe(job: Job) -> Iterator[Finding]:
    if job.context.piped:
        message = "the pipe hides the job's exit code, so a failure looks like success; add set -o pipefail"
        yield finding("warning", "no-pipefail", message, job.start)


def check_secrets(job: Job, machine: Machine) -> Iterator[Finding]:
    texts = [word.text for word in job.words]
    scripts = [word.source.holder for word in job.words if word.source and word.source.holder]
    for word, before, masked in zip(job.words, ["", *texts], machine.masked(texts), strict=False):
        if word.text != masked and not word.text.startswith(("/", "<")):  # a path, or a special token
            name = before if before.startswith("-") and "=" not in word.text else word.text.partition("=")[0]
            is_plain = name != word.text and not any(word is script for script in scripts)
            message = (
                f"a secret token is on the command line{f' ({name})' if is_plain else ''}, where other "
                "users can see it with ps; pass it in an exported variable, such as HF_TOKEN"
            )
            yield finding("warning", "secret", message, word)
            return
