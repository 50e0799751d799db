"""The flags that stand for settings."""

import argparse

from guarded_run.settings import Settings
from guarded_run.settings_sources import TABLES, fields, load_settings


def add_settings(parser: argparse.ArgumentParser, *names: str) -> None:
    """`--config`, and a flag for each of `names`."""
    parser.add_argument("--config", metavar="FILE", help="a TOML file of settings")
    for name in names:
        flag, field = f"--{name.replace('_', '-')}", fields()[name]
        if field.kind is bool:
            parser.add_argument(flag, action=argparse.BooleanOptionalAction, help=field.description)
        else:
            action = "append" if field.kind is tuple else "store"
            parser.add_argument(flag, action=action, metavar=field.metavar, help=field.description)


def add_every_setting(parser: argparse.ArgumentParser) -> None:
    add_settings(parser, *(name for name in fields() if name not in TABLES))


def settings_from(arguments: argparse.Namespace) -> Settings:
    flags = {name: value for name, value in vars(arguments).items() if name in fields()}
    return load_settings(flags, arguments.config)
