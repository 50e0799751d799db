"""`guarded-run report`."""

import argparse
import sys
from pathlib import Path

from guarded_run.errors import UsageError
from guarded_run.records.files import replace_file
from guarded_run.views.report import render
from guarded_run.views.runs import choose_run
from guarded_run.views.safety import clean_line

EXAMPLES = """\
  guarded-run report                                the newest run
  guarded-run report guarded-runs/4711              writes guarded-runs/4711/report.html
  guarded-run report guarded-runs/4711 -o run.html"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", nargs="?", metavar="RUN_DIR", help="a run's folder or name (default: the newest)"
    )
    parser.add_argument("-o", "--output", metavar="FILE", help="- for stdout (default: RUN_DIR/report.html)")


def run(arguments: argparse.Namespace) -> int:
    chosen = choose_run(arguments.run_dir)
    page = render(chosen).encode()
    if arguments.output == "-":
        sys.stdout.buffer.write(page)
        return 0
    target = Path(arguments.output or chosen.folder.path)
    try:
        if target.is_dir():
            target /= "report.html"
        if target.exists() and not target.is_file():  # such as /dev/stdout, which must not be replaced
            target.write_bytes(page)
            return 0
        replace_file(target.resolve(), page)
    except OSError as error:
        raise UsageError(f"cannot write {target}: {error.strerror}; choose another place with -o") from None
    print(clean_line(str(target)))
    return 0
