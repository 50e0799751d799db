"""Picks the subcommand. Only its module is imported, to keep start-up short."""

import argparse
import importlib
import io
import os
import sys
from collections.abc import Sequence
from types import ModuleType
from typing import NoReturn

from guarded_run.cli import SUBCOMMANDS
from guarded_run.errors import EXIT_USAGE, UsageError


class Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise UsageError(f"{message}; see '{self.prog} --help'")


def load(subcommand: str | None) -> tuple[ModuleType, Parser]:
    """The module and the parser of a subcommand, or of supervising a command."""
    module = importlib.import_module(f"guarded_run.cli.{subcommand or 'supervise'}")
    parser = Parser(
        prog=f"guarded-run {subcommand}" if subcommand else "guarded-run",
        description=SUBCOMMANDS.get(subcommand or ""),
        epilog=f"examples:\n{module.EXAMPLES}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    module.add_arguments(parser)
    return module, parser


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    subcommand = words.pop(0) if words and words[0] in SUBCOMMANDS else None
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="replace")  # a login node's locale may not have a bar's blocks
    try:
        module, parser = load(subcommand)
        code: int = module.run(parser.parse_args(words))
    except UsageError as error:
        from guarded_run.records.redaction import Redactor

        addresses = [word.partition("=")[2] or word for word in words if "://" in word]
        print(f"guarded-run: {Redactor(words, os.environ, addresses).text(str(error))}", file=sys.stderr)
        return EXIT_USAGE
    except KeyboardInterrupt:
        return 130
    except BrokenPipeError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 1)  # or Python complains again as it exits
        return 141
    return code
