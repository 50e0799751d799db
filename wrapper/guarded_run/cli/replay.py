"""`guarded-run replay`: what the guard would have done."""

import argparse
import codecs
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

import msgspec

from guarded_run.cli.options import add_settings, settings_from
from guarded_run.durations import format_duration
from guarded_run.errors import UsageError
from guarded_run.judging.account import Account
from guarded_run.judging.replaying import Event, Replayed, replay_run, replay_trace
from guarded_run.judging.stalls import Limits
from guarded_run.reading.rules import Rulebook
from guarded_run.records.folder import RunFolder
from guarded_run.records.redaction import Redactor, inert
from guarded_run.settings import Settings

EXAMPLES = """\
  guarded-run replay guarded-runs/<id>
  guarded-run replay guarded-runs/<id> --idle-limit 10s
  guarded-run replay trace.tsv --json        # rows of seconds<TAB>line
"""

_ROW = re.compile(rb'\s*"?\+?([0-9]{1,12}(?:\.[0-9]*)?(?:[eE][-+]?0?[0-9])?)"? *(?:\t|$)')
_SHAPE = "rows are seconds<TAB>line, such as '12.5<TAB>step 3', in UTF-8"
_LONGEST_ROW = 1 << 20
_LONGEST_EVENT = 1 << 26
_HEADING_ROWS = 5
_SKEW = 60.0  # rows of different ranks may be this far out of order
_EPOCH = 1e8  # larger times are dates


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("trace", metavar="TRACE", help="a run folder, a file of seconds<TAB>line rows, or -")
    parser.add_argument("--json", action="store_true", help="print the verdicts as JSON")
    add_settings(parser, "idle_limit", "stall_timeout", "progress")


def run(arguments: argparse.Namespace) -> int:
    settings, path = settings_from(arguments), Path(arguments.trace)
    if path.is_dir():
        path = RunFolder(path).events
    try:
        with sys.stdin.buffer if arguments.trace == "-" else path.open("rb") as file:
            verdicts = _replay(file, path, settings)
    except OSError as error:
        raise UsageError(f"cannot read {path}: {error.strerror}; give a run folder or a trace") from None
    redactor = Redactor([], os.environ)
    if arguments.json:
        print(msgspec.json.encode(redactor.data({"verdicts": verdicts})).decode())
        return 0
    several = any(verdict.attempt > 1 for verdict in verdicts)
    for verdict in verdicts:
        when = f"attempt {verdict.attempt}, " * several + f"at {verdict.at:.1f}s"
        print(inert(redactor.text(f"{when}: {verdict.action} ({verdict.state}): {verdict.reason}")))
    if not any(verdict.action == "kill" for verdict in verdicts):
        print("The guard would not have ended this job for a pause.")
    return 0


def _replay(file: BinaryIO, path: Path, settings: Settings) -> list[Replayed]:
    chosen = {name: value for name in ("idle_limit", "stall_timeout") if (value := getattr(settings, name))}
    if path.suffix == ".jsonl":
        return list(replay_run(_events(file, path), chosen))
    account = Account(Rulebook.load(settings.rules, settings.progress))
    rows = _rows(file, path)
    first = next(rows)
    origin = first[0] if first[0] > _EPOCH else 0.0
    timed = ((at - origin, line) for at, line in itertools.chain([first], rows))
    verdicts = replay_trace(timed, account, Limits(**chosen))
    return [msgspec.structs.replace(verdict, at=verdict.at + origin) for verdict in verdicts]


def _lines(file: BinaryIO, longest: int) -> Iterator[bytes]:
    """Of a longer line, only the start."""
    while line := file.readline(longest):
        yield line.removeprefix(codecs.BOM_UTF8)
        while line and not line.endswith(b"\n"):
            line = file.readline(longest)


def _rows(file: BinaryIO, path: Path) -> Iterator[tuple[float, bytes]]:
    """Gives at least one."""
    latest: float | None = None
    for number, line in enumerate(_lines(file, _LONGEST_ROW), 1):
        line = line.rstrip(b"\r\n")
        if re.search(rb"\r[0-9.]+\t", line):
            raise UsageError(f"{path}: its rows end in a bare carriage return; save it with LF or CRLF")
        match = _ROW.match(line)
        if match and b"\0" not in line[:4]:
            at = float(match[1])
            if latest is not None and at < latest - _SKEW:
                back = format_duration(latest - at)
                raise UsageError(
                    f"{path}, line {number}: the time goes back by {back}; sort the rows by time"
                )
            latest = max(at, latest or 0.0)
            yield latest, line[match.end() :] + b"\n"
        elif line.strip() and not line.startswith(b"#") and (latest is not None or number > _HEADING_ROWS):
            raise UsageError(f"{path}, line {number}: no time and tab at its start; {_SHAPE}")
    if latest is None:
        raise UsageError(f"{path} has no timed row; {_SHAPE}")


def _events(file: BinaryIO, path: Path) -> Iterator[Event]:
    """A row that was cut short by a crash or a full disk is passed over."""
    decoder, attempts = msgspec.json.Decoder(Event), 0
    for number, line in enumerate(_lines(file, _LONGEST_EVENT), 1):
        try:
            event = decoder.decode(line)
        except msgspec.ValidationError as error:
            raise UsageError(f"{path}, line {number}: not an event of this version: {error}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            continue
        attempts += event.event == "attempt-started"
        yield event
    if not attempts:
        raise UsageError(f"{path} records no attempt; give a run folder, or a trace: {_SHAPE}")
