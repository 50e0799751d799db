"""Whether a command continues from its checkpoint when it is run again, and what it must be told."""

from fnmatch import fnmatchcase

from msgspec import Struct

from guarded_run.commands.launch import Edit
from guarded_run.commands.trainer import Trainer
from guarded_run.commands.words import UNKNOWN


class Resuming(Struct, frozen=True, kw_only=True):
    option: str | None = None
    value: str | None = None  # with {checkpoint} or {output} in it. None: the option is a flag
    by_itself: bool = False  # as it stands, the command finds its newest checkpoint
    certain: bool = True  # False: the option is worth adding, but the script may ignore it
    obstacle: str | None = None  # why it does not resume

    @property
    def names_checkpoint(self) -> bool:
        return self.option is not None and "{checkpoint}" in (self.value or "")

    def edit(self, trainer: Trainer, checkpoint: str, output: str) -> Edit | None:
        if self.option is None:
            return None
        parts = [part.replace("{output}", output) for part in (self.value or "").split("{checkpoint}")]
        return trainer.edit(self.option, checkpoint.join(parts) if self.value else None)


def how_to_resume(trainer: Trainer) -> Resuming:
    profile = trainer.profile
    if obstacle := trainer.first_on(profile.resume_obstacles):
        return Resuming(obstacle=f"with {obstacle} it does not continue where it stopped")
    if profile.resumes_if:
        is_on = trainer.first_on(profile.resumes_if) is not None
        return Resuming(by_itself=is_on, obstacle=None if is_on else f"{profile.resumes_if[0]} is off")
    if profile.resume is None:
        return Resuming(obstacle="the guard knows no resume option for it")
    if "(" in profile.resume:
        return _from_script(trainer, profile.resume)
    return _by_option(trainer, profile.resume)


def _by_option(trainer: Trainer, option: str) -> Resuming:
    profile, setting, output = trainer.profile, trainer.setting([option]), trainer.output()
    wanted = profile.resume_value.replace("{output}", output or UNKNOWN)
    value = setting.value if setting else UNKNOWN
    is_set = UNKNOWN not in value and (value.rstrip("/") == wanted.rstrip("/") or value in profile.latest)
    return Resuming(option=option, value=profile.resume_value, by_itself=is_set)


def _from_script(trainer: Trainer, parameter: str) -> Resuming:
    """An option only works if the script passes it on."""
    script, likely = trainer.script, trainer.profile.likely_resume
    values = script.values(parameter) if script else []
    finds_latest = any(fnmatchcase(value, latest) for value in values for latest in trainer.profile.latest)
    if script and "last" in values and not {"save_last", "dirpath"} <= script.names:
        finds_latest = False  # Lightning would look for last.ckpt in a new version's empty folder
    if trainer.first_on(["--overwrite_output_dir"]):
        finds_latest = False
    for option in filter(None, map(trainer.option_for, values)):
        argument = script.declaring(option) if script else None
        if argument and not argument.is_flag:
            return Resuming(
                option=option, value="{checkpoint}", by_itself=finds_latest and _is_unconditional(trainer)
            )
        return Resuming(option=option, by_itself=trainer.job.program.find(option) is not None)
    if script and finds_latest:
        switches = [known for name, known in script.arguments.items() if "resum" in name]
        if not switches:
            return Resuming(by_itself=True)
        if len(switches) == 1 and switches[0].is_flag and "no" not in switches[0].spelling:
            option = switches[0].spelling
            return Resuming(option=option, by_itself=trainer.job.program.find(option) is not None)
    # The call may be in a module that the script imports.
    is_elsewhere = script is None or not any(name.endswith("Trainer") for name in script.names)
    if likely and is_elsewhere and (script is None or script.declaring(likely)):
        return Resuming(option=likely, value="{checkpoint}", certain=False)
    return Resuming(
        obstacle=f"the script passes no option to {parameter.replace('?', '').replace(')', '=)')}"
    )


def _is_unconditional(trainer: Trainer) -> bool:
    """A script with a resume option of its own may look for the newest checkpoint only when given that."""
    return trainer.script is not None and not any("resum" in name for name in trainer.script.arguments)
