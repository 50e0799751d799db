"""`guarded-run status`."""

import argparse
import json
import shutil
import sys
import time

from guarded_run.cli.terminal import is_terminal, painter
from guarded_run.errors import UsageError
from guarded_run.locations import RUNS_FOLDER
from guarded_run.views import status
from guarded_run.views.runs import is_run_folder, list_runs, locate, read_run
from guarded_run.views.safety import clean_line

EXAMPLES = """\
  guarded-run status                      your runs, and what needs attention
  guarded-run status guarded-runs/4711    one run in detail
  guarded-run status --watch              refresh until Ctrl-C
  guarded-run status --json | jq '.runs[] | select(.needs_attention) | .path'"""

_REFRESH_SECONDS = 2.0
_WIDTH_IN_A_PIPE = 160
_CLEAR = "\x1b[H\x1b[J"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", nargs="?", metavar="RUN_DIR", help="a run's folder or name, or a folder of runs"
    )
    parser.add_argument("--json", action="store_true", help="print JSON; with --watch, one line each time")
    parser.add_argument("-w", "--watch", action="store_true", help="refresh until Ctrl-C, or the run's end")
    parser.add_argument("-a", "--all", action="store_true", help="leave out no old runs or attempts")


def run(arguments: argparse.Namespace) -> int:
    redraws = arguments.watch and not arguments.json and is_terminal(sys.stdout)
    while True:
        began = time.monotonic()
        lines, is_over = _look(arguments)
        is_last = is_over or not arguments.watch
        if redraws and not is_last:
            lines = lines[: shutil.get_terminal_size().lines - 1]
        print((_CLEAR if redraws else "") + "\n".join(lines), flush=True)
        if is_last:
            return 0
        # Many runs on a slow shared file system are read less often.
        time.sleep(max(_REFRESH_SECONDS, 4 * (time.monotonic() - began)))
        if not redraws and not arguments.json:
            print()


def _look(arguments: argparse.Namespace) -> tuple[list[str], bool]:
    """The lines to print, and whether they will never change."""
    path = None if arguments.run_dir is None else locate(arguments.run_dir)
    width = max(shutil.get_terminal_size().columns, 40) if is_terminal(sys.stdout) else _WIDTH_IN_A_PIPE
    indent = None if arguments.watch else 2
    if path is not None and is_run_folder(path):
        one = read_run(path, time.time())
        is_over = one.state not in ("running", "requeued")
        if arguments.json:
            return [json.dumps(status.as_data(one), indent=indent)], is_over
        return list(status.detail(one, painter(), width, arguments.all)), is_over

    runs, damaged = list_runs(path, time.time())
    if path is not None and not (runs or damaged or arguments.watch or path.name == RUNS_FOLDER):
        raise UsageError(f"{path} has no summary.json that can be read, and holds no run folders")
    if arguments.json:
        problems = [{"path": str(folder.path), "problem": clean_line(folder.problem)} for folder in damaged]
        return [
            json.dumps({"runs": list(map(status.as_data, runs)), "damaged": problems}, indent=indent)
        ], False
    lines = list(status.overview(runs, damaged, painter(), width, arguments.all))
    return lines or ["No runs yet. Start one with: guarded-run -- COMMAND"], False
