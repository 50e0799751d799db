"""`guarded-run stacks`."""

import argparse
import json
import sys

import msgspec

from guarded_run.cli.terminal import painter
from guarded_run.errors import UsageError
from guarded_run.judging.findings import Group
from guarded_run.views import words
from guarded_run.views.runs import choose_run
from guarded_run.views.safety import cleaned_groups
from guarded_run.views.stacks import request_stacks

EXAMPLES = """\
  guarded-run stacks                             where each rank of the newest run is now
  guarded-run stacks guarded-runs/4711 --json"""

_TIMEOUT = 150.0  # NFS may hide the request for a minute, and the answer for another


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "run_dir", nargs="?", metavar="RUN_DIR", help="a run's folder or name (default: the newest)"
    )
    parser.add_argument("--json", action="store_true", help="print JSON")


def run(arguments: argparse.Namespace) -> int:
    chosen = choose_run(arguments.run_dir)
    groups = request_stacks(chosen.folder.path, _TIMEOUT) if chosen.state == "running" else None
    saved = None
    if groups is None:
        saved = next((attempt for attempt in reversed(chosen.summary.attempts) if attempt.stacks), None)
        if saved is None:
            raise UsageError(f"{chosen.name} is not running, and saved no stacks; see 'guarded-run status'")
        groups = saved.stacks
        print(f"guarded-run: not running; these were saved as attempt {saved.number} ended", file=sys.stderr)
    groups = cleaned_groups(groups)
    if arguments.json:
        print(json.dumps({"live": saved is None, "groups": msgspec.to_builtins(groups)}, indent=2))
    else:
        print(
            "\n\n".join(map(_text, groups))
            or "No rank could be seen: none runs yet, or all are out of reach."
        )
    return 0


def _text(group: Group) -> str:
    paint = painter()
    return "\n    ".join([f"{paint(words.who(group), 'bold')}: {group.headline}", *group.lines])
