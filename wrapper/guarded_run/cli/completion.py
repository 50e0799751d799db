"""`guarded-run completion`."""

import argparse

import shtab

from guarded_run.cli import SUBCOMMANDS
from guarded_run.cli.main import load

EXAMPLES = """\
  guarded-run completion bash > ~/.local/share/bash-completion/completions/guarded-run
  guarded-run completion zsh > ~/.zfunc/_guarded-run
  guarded-run completion fish > ~/.config/fish/completions/guarded-run.fish"""

_PATHS = {
    **dict.fromkeys(("DIR", "RUN_DIR"), shtab.DIRECTORY),
    **dict.fromkeys(("FILE", "GLOB", "LOG", "SCRIPT", "TRACE"), shtab.FILE),
}
# After `--` comes the user's own command, where file names must complete as they always do.
_BEFORE = {
    "zsh": "local dashes=${words[(i)--]}\n"
    "if (( dashes < CURRENT )); then shift $dashes words; (( CURRENT -= dashes )); _normal; return; fi"
}
_AFTER = {
    "bash": "compopt -o default guarded-run",
    "fish": "complete -c guarded-run -n 'contains -- -- (commandline -opc)' --force-files",
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "fish"))


def run(arguments: argparse.Namespace) -> int:
    # The real parsers are separate, to keep start-up short. Here they are joined into one tree.
    root = argparse.ArgumentParser(prog="guarded-run")
    _copy_arguments(load(None)[1], root, positionals=False)
    subcommands = root.add_subparsers()
    for name, summary in SUBCOMMANDS.items():
        _copy_arguments(load(name)[1], subcommands.add_parser(name, help=summary), positionals=True)
    print(shtab.complete(root, arguments.shell, preamble=_BEFORE.get(arguments.shell, "")))
    print(_AFTER.get(arguments.shell, ""))
    return 0


def _copy_arguments(
    source: argparse.ArgumentParser, target: argparse.ArgumentParser, positionals: bool
) -> None:
    for action in source._actions:
        if action.dest != "help" and (positionals or action.option_strings):
            if kind := _PATHS.get(str(action.metavar or action.dest).upper()):
                vars(action)["complete"] = kind
            target._add_action(action)
