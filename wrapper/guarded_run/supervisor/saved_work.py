"""This run's checkpoints, and how its command gets back to the newest."""

import glob
import os
import re
from collections.abc import Sequence

from guarded_run.commands.command import Job
from guarded_run.commands.launch import Edit, LaunchHistory
from guarded_run.commands.resuming import how_to_resume
from guarded_run.commands.trainer import Trainer
from guarded_run.commands.words import UNKNOWN
from guarded_run.probing.checkpoints import (
    Checkpoint,
    entries,
    find_checkpoints,
    is_complete,
    newest_saved_state,
)
from guarded_run.summary import Attempt

_OUTPUT_OPTION = r"\b(?:out|save|ckpt|checkpoint|work|exp|run)\w*(?:$|-(?:dir|path|folder|root|file))"
_MOST_NAMED_PATHS = 100


class SavedWork:
    """Each method looks at the disk anew."""

    def __init__(self, trainer: Trainer, history: LaunchHistory, attempts: Sequence[Attempt]) -> None:
        self.trainer = trainer
        self.resuming = how_to_resume(trainer)
        self.output = trainer.output() or UNKNOWN
        self.folder = trainer.job.path(self.output) if trainer.profile.checkpoints else None
        self._earlier = self.snapshot() if history.began_at is None else history.earlier
        self._attempts = attempts

    def candidates(self) -> list[Checkpoint]:
        profile = self.trainer.profile
        return find_checkpoints(self.folder, profile.checkpoints, profile.complete) if self.folder else []

    def snapshot(self) -> dict[str, float]:
        return dict.fromkeys(self._run_folders(), 0.0) | {one.name: one.saved_at for one in self.candidates()}

    def newest(self) -> Checkpoint | None:
        """The newest whole one that this run wrote."""
        own = (one for one in self.candidates() if self._earlier.get(one.name) != one.saved_at)
        others = tuple(f"{name}/" for name in set(self._run_folders()) - set(self.own_run_folders() or ()))
        return next((one for one in own if not one.name.startswith(others) and self.is_whole(one)), None)

    def earlier(self) -> Checkpoint | None:
        """The newest that another run left."""
        return next((one for one in self.candidates() if self._earlier.get(one.name) == one.saved_at), None)

    def starts_from_earlier(self) -> bool:
        """Whether the user's own command continues from a checkpoint that was there before."""
        option = self.resuming.option
        is_told = self.resuming.by_itself or (option and self.trainer.first_on([option]))
        return bool(is_told) and any(map(self.is_whole, self.candidates()))

    def is_whole(self, checkpoint: Checkpoint) -> bool:
        return is_complete(os.path.join(self.folder or "", checkpoint.name), self.trainer.profile.complete)

    def edit(self, checkpoint: str) -> Edit | None:
        return self.resuming.edit(self.trainer, os.path.join(self.output, checkpoint), self.output)

    def wrong_pick(self) -> Checkpoint | None:
        """The checkpoint that a program which picks the highest step would load, if it must not."""
        highest = max(self.candidates(), key=lambda one: one.step, default=None)
        if highest is None or (self.is_whole(highest) and self.resuming.by_itself):
            return None
        newest = self.newest()
        is_asked = self.resuming.by_itself or newest is not None
        return highest if is_asked and highest != newest else None

    def _run_folders(self) -> list[str]:
        patterns = self.trainer.profile.run_folders if self.folder else ()
        names = (name for pattern in patterns for name in glob.glob(pattern, root_dir=self.folder))
        return list({name.removesuffix("/checkpoints") for name in names})

    def own_run_folders(self) -> list[str] | None:
        """Lightning makes a version_N at each start. None if there are more than this run can have made."""
        folders = self._run_folders()
        job_ids = tuple(f"_{attempt.job_id}" for attempt in self._attempts if attempt.job_id)
        if named := [name for name in folders if name.endswith(job_ids)]:
            return named
        new = [name for name in folders if name not in self._earlier]
        return new if len({os.path.basename(name) for name in new}) <= max(len(self._attempts), 1) else None


def newest_unknown_checkpoint(job: Job, saved: SavedWork | None, since: float) -> float | None:
    """Only where the command or its script points: the working folder may be shared with other jobs."""
    folder = saved.folder if saved else None
    if folder and folder.strip("./") and (found := newest_saved_state([folder], since, every_subfolder=True)):
        return found
    names = [word.text.rpartition("=")[2] for word in job.program.words[1:_MOST_NAMED_PATHS]]
    source = saved.trainer.source if saved else None
    if source and not any(re.search(_OUTPUT_OPTION, option.key) for option in job.program.options):
        stems = ((name, re.match(r"[^\W\d]{3,}", name)) for name in entries(job.path(".") or "."))
        names += [name for name, stem in stems if stem and re.search(f"['\"](?:\\./)?{stem[0]}", source)]
    return newest_saved_state([path for name in names if name and (path := job.path(name))], since)
