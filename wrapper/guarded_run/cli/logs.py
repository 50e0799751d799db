"""`guarded-run logs`."""

import argparse
import os
import sys
import time

from guarded_run.cli.terminal import is_terminal
from guarded_run.errors import UsageError
from guarded_run.records.redaction import Redactor
from guarded_run.records.state import RunState
from guarded_run.views import words
from guarded_run.views.output import Copies, Position, made_safe
from guarded_run.views.runs import choose_folder, read_run

EXAMPLES = """\
  guarded-run logs -n 50                             the end of the newest run
  guarded-run logs guarded-runs/4711 -f -n 10        follow it, through restarts
  guarded-run logs guarded-runs/4711 --attempt 1 --rank 3"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", nargs="?", metavar="RUN_DIR", help="a run's folder or name (default: the newest)"
    )
    parser.add_argument("--rank", type=int, metavar="N", help="only the lines known to be this global rank's")
    parser.add_argument("--attempt", type=int, metavar="N", help="only this attempt (default: each in turn)")
    parser.add_argument("-n", "--lines", type=int, metavar="N", help="only the last N lines")
    parser.add_argument("-f", "--follow", action="store_true", help="go on printing until the run ends")
    parser.add_argument("--raw", action="store_true", help="the exact bytes, with their escapes and secrets")


def run(arguments: argparse.Namespace) -> int:
    for option in ("rank", "attempt", "lines"):
        if (getattr(arguments, option) or 0) < 0:
            raise UsageError(f"--{option} cannot be negative")
    folder = choose_folder(arguments.run_dir)
    copies = Copies(folder, arguments.attempt, arguments.rank)

    def goes_on() -> bool:
        if not arguments.follow:
            return False
        latest = read_run(folder.path, time.time())
        is_past = arguments.attempt is not None and latest.attempt.number > arguments.attempt
        return latest.state in ("running", "requeued") and not is_past

    try:
        if not goes_on():
            _check_choice(copies, arguments)
        start = Position() if arguments.lines is None else copies.before_last(arguments.lines)
        pieces = copies.read(start, goes_on)
        if not arguments.raw:
            state = RunState.load(folder)
            redactor = Redactor(state.command if state else (), os.environ)
            pieces = made_safe(pieces, redactor, redraw=is_terminal(sys.stdout))
        for piece in pieces:
            if isinstance(piece, bytes):
                sys.stdout.buffer.write(piece)
                sys.stdout.buffer.flush()
            elif piece:
                print(f"guarded-run: {piece}", file=sys.stderr)
    except BrokenPipeError:
        raise
    except OSError as error:
        raise UsageError(f"cannot copy the output in {folder.path}: {error.strerror}") from None
    return 0


def _check_choice(copies: Copies, arguments: argparse.Namespace) -> None:
    attempts = copies.attempts()
    if not attempts:
        raise UsageError(f"{arguments.run_dir or 'the newest run'} holds no output; is it a run folder?")
    if arguments.attempt not in (None, *attempts):
        raise UsageError(f"there is no attempt {arguments.attempt}; choose from {words.ranges(attempts)}")
    if arguments.rank is not None and arguments.rank not in (ranks := copies.ranks()):
        choices = (
            f"choose from {words.ranges(ranks)}" if ranks else "no line named its rank; leave out --rank"
        )
        raise UsageError(f"there is no output of rank {arguments.rank}; {choices}")
