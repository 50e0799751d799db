"""`guarded-run daemon`: looks after submitted jobs from outside."""

import argparse

from guarded_run.durations import parse_duration
from guarded_run.errors import UsageError

EXAMPLES = """\
  guarded-run daemon
  systemctl --user enable --now guarded-run-daemon
  */3 * * * * $HOME/.local/bin/guarded-run daemon --once     (a line for crontab or scrontab)"""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--once", action="store_true", help="look once and exit, as for cron")
    parser.add_argument("--interval", metavar="T", default="60s", help="time between looks (default: 60s)")


def run(arguments: argparse.Namespace) -> int:
    from guarded_run.daemon.service import Daemon

    interval = parse_duration(arguments.interval)
    if interval <= 0:
        raise UsageError("--interval must be above zero, like 60s or 2m")
    return Daemon().once() if arguments.once else Daemon().serve(interval)
