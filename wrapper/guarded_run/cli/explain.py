"""`guarded-run explain`: why a job ended, from its logs."""

import argparse
import os
import shutil
import sys
import textwrap
from collections.abc import Iterator, Sequence

import msgspec

from guarded_run.causes import Cause
from guarded_run.cli.log_files import Log, find_logs, read_log, total_size
from guarded_run.cli.options import add_settings, settings_from
from guarded_run.cli.terminal import painter, progress_bar
from guarded_run.judging.account import Account
from guarded_run.judging.findings import Diagnosis, Group
from guarded_run.reading.rules import Rulebook
from guarded_run.records.redaction import Redactor, inert
from guarded_run.views.words import ranges

EXAMPLES = """\
  guarded-run explain slurm-4711.out slurm-4711.err
  guarded-run explain --json logs/          # a folder of per-rank logs, or a run folder
  kubectl logs trainer-0 | guarded-run explain -
"""
_SCREEN = 23  # lines
_LABEL = 10
_RANGES_SHOWN = 3


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("logs", nargs="+", metavar="LOG", help="one job's files, .gz files, folders, or -")
    parser.add_argument("--json", action="store_true", help="print the diagnosis as JSON")
    add_settings(parser, "progress")


def run(arguments: argparse.Namespace) -> int:
    settings = settings_from(arguments)
    logs = find_logs(arguments.logs)
    redactor = Redactor((), os.environ)
    diagnosis = redactor.data(_read(logs, Rulebook.load(settings.rules, settings.progress)))
    if arguments.json:
        sys.stdout.buffer.write(msgspec.json.format(msgspec.json.encode(diagnosis)) + b"\n")
    else:
        has_many = len({log.name for log in logs}) > 1
        text = "\n".join(_screen(msgspec.convert(diagnosis, Diagnosis), has_many))
        sys.stdout.buffer.write(text.encode() + b"\n")
    sys.stdout.flush()
    return 0


def _read(logs: Sequence[Log], rulebook: Rulebook) -> Diagnosis:
    account = Account(rulebook, is_live=False)
    with progress_bar(total_size(logs)) as advance:
        for log in logs:
            for chunk in read_log(log, advance, _warn):
                account.feed(log.name, chunk, 0.0, log.origin)
    account.close(0.0)
    return account.diagnose()


def _warn(text: str) -> None:
    print(f"guarded-run: {inert(text)}", file=sys.stderr)


def _screen(diagnosis: Diagnosis, has_many_files: bool) -> Iterator[str]:
    paint = painter()
    width = max(60, min(shutil.get_terminal_size((100, 24)).columns, 120)) - _LABEL
    known = (("rank", diagnosis.rank), ("host", diagnosis.host), ("last step", diagnosis.last_step))
    where = ", ".join(f"{name} {value}" for name, value in known if value is not None)
    evidence = [
        f"{item.source if has_many_files else 'line'}{':' if has_many_files else ' '}{item.line}: {item.text}"
        for item in diagnosis.evidence
    ]
    sections = {
        "What": _wrapped(diagnosis.headline, width, 3),
        "Where": _wrapped(where, width, 1),
        "Errors": [],
        "Evidence": [line for text in evidence for line in _wrapped(text, width, 1)],
        "Next": [line for text in diagnosis.advice for line in _wrapped(f"- {text}", width, 4)],
    }
    if len(diagnosis.groups) > 1 or any(group.count > 1 or group.lines for group in diagnosis.groups):
        errors = [line for number, g in enumerate(diagnosis.groups) for line in _group(g, width, number == 0)]
        sections["Errors"] = errors[: max(1, _SCREEN - 1 - sum(map(len, sections.values())))]
    colour = "green" if diagnosis.cause is Cause.NONE else "red"
    yield paint("Cause".ljust(_LABEL), "bold") + paint(diagnosis.cause.value, colour)
    for label, lines in sections.items():
        for number, line in enumerate(lines):
            yield (" " * _LABEL if number else paint(label.ljust(_LABEL), "bold")) + line


def _wrapped(text: str, width: int, most: int) -> list[str]:
    text = " ".join(inert(text).split())
    if most == 1:
        return [text if len(text) <= width else f"{text[: width - 3]}..."] if text else []
    indent = "  " if text.startswith("- ") else ""
    return textwrap.wrap(
        text, width, max_lines=most, placeholder=" ...", subsequent_indent=indent, break_on_hyphens=False
    )


def _group(group: Group, width: int, with_frames: bool) -> list[str]:
    if len(group.ranks) == 1:
        who = f"rank {group.ranks[0]}: "
    elif group.ranks:
        who = f"{group.count:,} ranks ({ranges(group.ranks, _RANGES_SHOWN)}): "
    else:
        who = f"{group.count:,} times: " if group.count > 1 else ""
    frames = [
        f"  {line}" for frame in group.lines if with_frames for line in _wrapped(_short(frame), width - 2, 1)
    ]
    return [*_wrapped(who + group.headline, width, 1), *frames]


def _short(frame: str) -> str:
    _, installed, rest = frame.rpartition("-packages/")
    return f'File ".../{rest}' if installed else frame
