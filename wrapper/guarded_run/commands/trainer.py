"""A job's program together with its framework's profile: what its settings are, and how to change them."""

import re
from collections.abc import Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from msgspec import Struct

from guarded_run.commands.command import Files, Job
from guarded_run.commands.configs import read_config
from guarded_run.commands.launch import Edit
from guarded_run.commands.options import key_of
from guarded_run.commands.profiles import Profile
from guarded_run.commands.sources import OPTION_MARK, Script, read_source
from guarded_run.commands.words import UNKNOWN, number

_OFF = ("false", "0", "no", "none", "null", "-1")
_FILE_ENDINGS = (".json", ".yaml", ".yml")
_FROM_OPTION = f"{OPTION_MARK}(\\w+){OPTION_MARK}"


class Setting(Struct, frozen=True):
    name: str | None  # None: the script fixes it, so no option changes it
    value: str

    @property
    def count(self) -> int | None:
        return number(self.value)

    @property
    def is_on(self) -> bool:
        return self.value.lower() not in _OFF


class Trainer:
    def __init__(self, job: Job, profile: Profile, files: Files, source: str | None) -> None:
        self.job = job
        self.profile = profile
        self.files = files
        self.source = source

    @cached_property
    def script(self) -> Script | None:
        return read_source(self.source) if self.source else None

    @cached_property
    def config(self) -> dict[str, str] | None:
        """Empty if the command names no file, and None if it names one that the guard cannot use."""
        program = self.job.program
        if not program.options and any(word.text.endswith(_FILE_ENDINGS) for word in program.words):
            return None  # a script that takes all from one file accepts no option beside it
        path = program.value(*self.profile.config)
        return read_config(self.job.path(path), self.files) if path else {}

    def matches(self) -> bool:
        profile = self.profile
        return (
            (not profile.programs or any(map(self._is_program, profile.programs)))
            and (not profile.uses or any(map(self._uses, profile.uses)))
            and all(map(self._has_mark, profile.marks))
        )

    def setting(self, names: Sequence[str]) -> Setting | None:
        """The first of these that is set: in the command, the script or the file, or else by default."""
        given = (self._passed(name) if "(" in name else self._given(name) for name in names)
        defaults = (self._default(name) for name in names if "(" not in name)
        return next(filter(None, given), None) or next(filter(None, defaults), None)

    def first_on(self, names: Sequence[str]) -> str | None:
        """The name of a setting that is turned on."""
        settings = ((name, self.setting([name])) for name in names)
        return next((name.strip("()") for name, setting in settings if setting and setting.is_on), None)

    def option_for(self, value: str) -> str | None:
        """The option, if a value in the script is exactly one option's."""
        match = re.fullmatch(_FROM_OPTION, value)
        argument = self.script.argument(match[1]) if match and self.script else None
        return argument.spelling if argument else None

    def edit(self, name: str, value: str | None) -> Edit:
        option = self.job.program.find(*self.profile.config)
        if self.profile.config_only and option:
            return Edit("config", name, value, option.spelling.rstrip("="))
        return Edit("option", name, value)

    def output(self) -> str | None:
        """The checkpoints' folder, as the job would write it."""
        setting = self.setting(self.profile.output)
        if setting:
            return setting.value
        if self.profile.default_output is None or self.config is None or self.job.program.partial:
            return None
        return re.sub(r"\{(.*?)\}", lambda field: self._value(field[1]), self.profile.default_output)

    def _value(self, name: str) -> str:
        setting = self.setting([name])
        return setting.value if setting else UNKNOWN

    def _is_program(self, pattern: str) -> bool:
        name = " ".join(word.text for word in self.job.program.words[: pattern.count(" ") + 1])
        return fnmatchcase(name, pattern) or fnmatchcase(name, f"*/{pattern}")

    def _uses(self, name: str) -> bool:
        return name in (self.source or "") and self.script is not None and name in self.script.names

    def _has_mark(self, name: str) -> bool:
        if any(word.text == name for word in self.job.program.words):
            return True
        setting = self._given(name)
        is_declared = (
            self.profile.uses and self.script and name.startswith("-") and self.script.declaring(name)
        )
        return bool(setting and setting.is_on) or bool(is_declared)

    def _given(self, name: str) -> Setting | None:
        option = None if self.profile.config_only else self.job.program.find(name)
        if option:
            return Setting(name, "true" if option.value is None else option.value)
        value = (self.config or {}).get(key_of(name))
        return None if value is None else Setting(name, value)

    def _default(self, name: str) -> Setting | None:
        if self.config is None or self.job.program.partial:
            return None
        if self.script:
            argument = self.script.declaring(name)
            if argument and argument.default is not None:
                return Setting(argument.spelling, argument.default)
            is_accepted = argument or self.profile.programs or "." in name
            if not is_accepted or key_of(name) in self.script.overridden:
                return None
        return Setting(name, self.profile.defaults[name]) if name in self.profile.defaults else None

    def _passed(self, parameter: str) -> Setting | None:
        """A function's argument in the script, traced back to the options."""
        values = self.script.values(parameter) if self.script else []
        if len(values) != 1:
            return Setting(None, UNKNOWN) if values else None
        if option := self.option_for(values[0]):
            return self.setting([option])
        return Setting(
            None, re.sub(_FROM_OPTION, lambda part: self._value(self.option_for(part[0]) or ""), values[0])
        )


def identify(job: Job, profiles: Sequence[Profile], files: Files) -> Trainer | None:
    name = job.program.name
    is_module = job.is_python and not name.endswith(".py")
    path = job.path(f"{name.replace('.', '/')}.py" if is_module else name)
    source = files.text(path) if path and path.endswith(".py") else None
    trainers = (Trainer(job, profile, files, source) for profile in profiles)
    return next((trainer for trainer in trainers if trainer.matches()), None)
