"""guarded-run [OPTIONS] -- COMMAND..."""

import argparse
from collections.abc import Sequence
from typing import Any

from guarded_run.cli import SUBCOMMANDS
from guarded_run.cli.options import add_every_setting, settings_from
from guarded_run.errors import UsageError

EXAMPLES = """\
  guarded-run -- torchrun --nproc-per-node 8 train.py
  guarded-run --resumable --checkpoint-signal USR1 -- srun python train.py
  guarded-run explain slurm-1234.out

Times are written 90s, 10m, 2h, 1h30m or 01:30:00."""


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: Any, **__: Any) -> None:
        from importlib.metadata import version

        print(f"guarded-run {version('guarded-run')}")
        parser.exit()


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "guarded-run [OPTIONS] -- COMMAND...\n       guarded-run SUBCOMMAND ..."
    listing = "\n".join(f"  {name:<12}{purpose}" for name, purpose in SUBCOMMANDS.items())
    parser.description = (
        "Supervises a training job: ends it when it is dead, names the cause, runs it again.\n\n"
        f"subcommands:\n{listing}"
    )
    parser.add_argument("--version", action=_Version, nargs=0, help="print the version")
    add_every_setting(parser)
    parser.add_argument("command", nargs=argparse.REMAINDER, help=argparse.SUPPRESS)


def _command(words: Sequence[str]) -> Sequence[str]:
    if words[1:] and words[0] == "--":
        return words[1:]
    problem = f"{words[0]!r} is not a subcommand" if words and words[0] != "--" else "no command was given"
    raise UsageError(
        f"{problem}; write 'guarded-run [OPTIONS] -- COMMAND...', or one of: {', '.join(SUBCOMMANDS)}"
    )


def run(arguments: argparse.Namespace) -> int:
    command, settings = _command(arguments.command), settings_from(arguments)
    from guarded_run.supervisor.startup import exit_as, guard, take_over_process

    signals = take_over_process()
    return exit_as(guard(command, settings, signals).exit_code or 0, signals)
