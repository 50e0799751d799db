"""The command of each attempt: the user's, with the corrections so far and the way back to its checkpoint."""

from __future__ import annotations

import os
import time
from collections.abc import Mapping, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from guarded_run.causes import Cause
from guarded_run.commands.draft import Draft
from guarded_run.commands.launch import Change, Correction, Edit, Launch, LaunchHistory, Proposal
from guarded_run.commands.layout import job_ranks
from guarded_run.judging.findings import Diagnosis
from guarded_run.probing import machine
from guarded_run.records.files import replace_file
from guarded_run.settings import Settings
from guarded_run.summary import Attempt

if TYPE_CHECKING:
    from guarded_run.commands.profiles import Profile
    from guarded_run.commands.remedies import Failure
    from guarded_run.commands.rules import Rule
    from guarded_run.commands.trainer import Trainer
    from guarded_run.supervisor.saved_work import SavedWork

_SPANNING_LAUNCHERS = ("srun", "openmpi", "mpich", "deepspeed")


class Relauncher:
    """`guards` is how many guards share the run, and so make the same corrections."""

    def __init__(
        self,
        command: Sequence[str],
        settings: Settings,
        history: LaunchHistory,
        run_dir: Path,
        guards: int = 1,
        environ: Mapping[str, str] = os.environ,
    ) -> None:
        self.history = history
        self._command = tuple(command)
        self._settings = settings
        self._run_dir = run_dir.absolute()
        self._guards = guards
        self._environ = environ
        self._attempts: Sequence[Attempt] = ()
        self._rules: tuple[Rule, ...] = ()
        self._original = self._draft(())
        if settings.corrections:
            from guarded_run.commands.rules import user_rules

            self._rules = user_rules(settings.corrections)
        if settings.profiles:
            _ = self._profiles  # a mistake in them is reported before the job starts

    def warnings(self) -> list[str]:
        """The cheap checks."""
        if not any(job.weight for job in self._original.reading.jobs):
            return []
        from guarded_run.supervisor.preflight import launch_warnings

        return launch_warnings(self._original.reading, self.saved_work())

    def launch(self, attempts: Sequence[Attempt]) -> Launch:
        """`attempts` are the earlier ones."""
        self._attempts = attempts
        if self.history.began_at is None:
            saved = self.saved_work()
            self.history.began_at, self.history.earlier = time.time(), saved.snapshot() if saved else {}
        elif not self._settings.observe:
            self.history.resume = self._resume()
        return self.replay()

    def replay(self) -> Launch:
        """The command as `history` has it, with nothing decided anew: for the guards that follow another."""
        resume = self.history.resume
        draft = self._draft(self.history.changes, resume.edits if resume else ())
        self._write_copies(draft)
        return replace(draft.launch(), resume=resume.correction if resume else None)

    def known_to_resume(self) -> bool:
        return self.why_not_resumable() is None

    def why_not_resumable(self) -> str | None:
        saved = self.saved_work()
        if saved is None:
            return "the guard knows no resume option for it"
        resuming = saved.resuming
        if resuming.obstacle or not resuming.certain:
            return resuming.obstacle or f"the guard cannot see that it passes {resuming.option} on"
        edit = saved.edit("checkpoint") if saved.folder else None
        place = self._draft(self.history.changes, [edit]).by_hand if edit else None
        if not resuming.by_itself and edit is None:
            return "the guard cannot tell where its checkpoints go"
        if not resuming.by_itself and place:
            return f"it needs {resuming.option} in {place}, which the guard does not edit"
        if not resuming.by_itself and saved.own_run_folders() is None:
            return f"another job also saves in {saved.output}, so its own checkpoints cannot be told"
        picks_itself = place or not resuming.names_checkpoint
        if picks_itself and self.history.began_at and (wrong := saved.wrong_pick()):
            return f"it would load {wrong.name} in {saved.output}, which is incomplete or another run's"
        if not resuming.by_itself and self._saves_elsewhere(saved):
            return f"its checkpoints are not directly in {saved.output}"
        return None

    def has_checkpoint(self) -> bool | None:
        """None where that cannot be told."""
        saved = self.saved_work()
        if self.newest_checkpoint() or (saved and saved.starts_from_earlier()):
            return True
        return False if saved and saved.folder and not self._saves_elsewhere(saved) else None

    def newest_checkpoint(self) -> float | None:
        """When this run last saved one."""
        saved = self.saved_work()
        if saved and saved.candidates():
            newest = saved.newest()
            return newest.saved_at if newest else None
        return self._newest_saved_state()

    def propose(self, diagnosis: Diagnosis, attempts: Sequence[Attempt]) -> Proposal:
        from guarded_run.commands.proposals import Trial, choose, take_back
        from guarded_run.commands.remedies import remedies
        from guarded_run.commands.rules import built_in_rules

        self._attempts = attempts
        steps = {attempt.number: attempt.last_step or 0 for attempt in attempts}
        trial = Trial(attempts[-1].number, diagnosis.cause, steps)
        changes, undone = take_back(self.history.changes, trial)
        draft = self._draft(changes)
        found = remedies(
            self._failure(diagnosis, attempts[-1]),
            draft,
            self._trainer(draft),
            self._rules + built_in_rules(),
        )
        proposal = choose(found, changes, trial, self._draft, is_alone=self._is_alone())
        suggested = None
        if undone or proposal.corrections or proposal.suggestion:  # for the user, should the guard stop here
            suggested = self._shell_text(proposal.changes, proposal.suggestion, resuming=True)
        return replace(proposal, corrections=(*undone, *proposal.corrections), suggested_command=suggested)

    def accept(self, proposal: Proposal) -> None:
        if proposal.corrections:
            self.history.changes = list(proposal.changes)

    def paste(self, *, resuming: bool = False) -> str | None:
        """The corrected command as shell text. With `resuming`, it continues from the newest checkpoint."""
        text = self._shell_text(self.history.changes, (), resuming=resuming)
        return None if text == self._original.shell_text() else text

    @cached_property
    def _profiles(self) -> tuple[Profile, ...]:
        from guarded_run.commands.profiles import load_profiles

        return load_profiles(self._settings.profiles)

    def _draft(self, changes: Sequence[Change], edits: Sequence[Edit] = ()) -> Draft:
        draft = Draft(self._command, self._environ, machine.FILES, str(self._run_dir / "corrected"))
        for change in changes:
            if not change.correction.taken_back:
                draft.apply(change.edits)
        return draft.apply(edits)

    def _shell_text(self, changes: Sequence[Change], edits: Sequence[Edit], *, resuming: bool) -> str:
        resume = self._resume() if resuming else None
        draft = self._draft(changes, [*edits, *(resume.edits if resume else ())])
        self._write_copies(draft)
        return draft.shell_text()

    def _write_copies(self, draft: Draft) -> None:
        for path, text in draft.copies.items():
            Path(path).parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(Path(path), text.encode())

    def _trainer(self, draft: Draft) -> Trainer | None:
        job = draft.job
        if job is None or not (job.weight or self._settings.profiles):
            return None
        from guarded_run.commands.trainer import identify

        return identify(job, self._profiles, draft.files)

    @cached_property
    def _first_trainer(self) -> Trainer | None:
        return self._trainer(self._original)

    def saved_work(self) -> SavedWork | None:
        if self._first_trainer is None:
            return None
        from guarded_run.supervisor.saved_work import SavedWork

        return SavedWork(self._first_trainer, self.history, self._attempts)

    def _resume(self) -> Change | None:
        saved = self.saved_work()
        newest = saved.newest() if saved else None
        edit = saved.edit(newest.name) if saved and newest else None
        if (
            not saved
            or not newest
            or not edit
            or (not saved.resuming.names_checkpoint and saved.wrong_pick())
        ):
            return None
        draft = self._draft(self.history.changes, [edit])
        if draft.by_hand or not draft.diff:
            return None
        reason = f"{newest.name} is this run's newest complete checkpoint"
        return Change(
            correction=Correction(name="resume", reason=reason, diff=tuple(draft.diff)), edits=(edit,)
        )

    def _saves_elsewhere(self, saved: SavedWork) -> bool:
        """The job has saved, by its own word or by the files, but not as its profile says."""
        is_announced = any(attempt.checkpointed for attempt in self._attempts)
        return not saved.candidates() and (is_announced or self._newest_saved_state() is not None)

    def _newest_saved_state(self) -> float | None:
        job, saved, since = self._original.job, self.saved_work(), self.history.began_at
        if job is None or since is None or not (saved or job.program.options):
            return None
        from guarded_run.supervisor.saved_work import newest_unknown_checkpoint

        return newest_unknown_checkpoint(job, saved, since)

    def _is_alone(self) -> bool:
        job = self._original.job
        if job is None or self._guards > 1 or job.wrapper(*_SPANNING_LAUNCHERS):
            return False
        return (job_ranks(job, machine.FILES).nodes or 1) > 1

    def _failure(self, diagnosis: Diagnosis, attempt: Attempt) -> Failure:
        from guarded_run.commands.remedies import Failure
        from guarded_run.probing.gpus import inventory

        gpus = inventory() if diagnosis.cause is Cause.GPU_MAPPING or "p2p" in diagnosis.facts else None
        return Failure(
            diagnosis=diagnosis,
            started=bool(diagnosis.last_step or attempt.last_step or attempt.checkpointed),
            has_checkpoint=diagnosis.cause is Cause.GPU_OOM and bool(self.has_checkpoint()),
            allow_tuning=self._settings.allow_tuning,
            gpus=gpus.count if gpus else None,
            nvlink=bool(gpus and gpus.nvlink),
            free_port=machine.free_port() if diagnosis.cause is Cause.PORT_IN_USE else None,
            open_files=machine.open_files_limits(),
            # The name cannot be guessed, so nobody else can have put compiled code there.
            folders={"run_dir": str(self._run_dir), "local_dir": f"/tmp/guarded-run-{os.urandom(8).hex()}"},
        )
