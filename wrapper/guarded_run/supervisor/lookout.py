"""Probes the ranks when the stall judge asks for it, and acts on its verdicts."""

import contextlib
import os
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import anyio
import msgspec
from anyio.abc import TaskGroup

from guarded_run.durations import format_duration
from guarded_run.judging.findings import Signs
from guarded_run.judging.samples import Sample
from guarded_run.judging.stacks import group_stacks
from guarded_run.judging.stalls import Limits, StallJudge
from guarded_run.judging.verdicts import Verdict
from guarded_run.records.files import replace_file
from guarded_run.supervisor.run import Run

if TYPE_CHECKING:
    from guarded_run.cluster.this_node import ThisNode

_SIGNS_EVERY = 10.0
_JOURNAL_RATE = 200  # bytes of samples a second, beyond a first allowance
_JOURNAL_ALLOWANCE = 4 << 20


class Lookout:
    def __init__(self, run: Run, node: Callable[[], "ThisNode"]) -> None:
        self._run, self._node = run, node
        self._limits = Limits(
            idle_limit=run.settings.idle_limit,
            stall_timeout=run.settings.stall_timeout,
            would_restart=run.safe_to_rerun(),
            remote=run.others is not None or "srun" in run.described.launchers,
        )
        self.judge = StallJudge(self._limits, run.recorder.state.learned)
        self._sample: Sample | None = None
        self._is_sampling = False
        self._asked_at = 0.0
        self._arrived = anyio.Event()
        self._logged_pause = False
        self._logged, self._logged_at = Signs(), 0.0
        self._sample_bytes = 0
        self._said = ""
        run.recorder.log("attempt-started", limits=self._limits)

    def revise_limits(self, signs: Signs) -> None:
        would_restart = self._run.safe_to_rerun()
        limits = msgspec.structs.replace(
            self._limits, would_restart=would_restart, world_size=signs.world_size
        )
        if limits != self._limits:
            self._limits = self.judge.limits = limits
            self._run.recorder.log("limits", limits=limits)

    async def rest(self, seconds: float) -> None:
        """A sample that arrives cuts the rest short."""
        if not self._is_sampling:
            await anyio.sleep(seconds)
            return
        with anyio.move_on_after(seconds):
            await self._arrived.wait()
        self._arrived = anyio.Event()

    def look(self, now: float, signs: Signs, tasks: TaskGroup) -> Verdict | None:
        """Gives a verdict to kill."""
        sample, self._sample = self._sample, None
        if signs.advanced_at is not None and signs.advanced_at > self._asked_at:
            sample = None
        verdict = self.judge.judge(now, signs, sample)
        self._log(now, signs, sample, verdict)
        if not self._is_sampling and self.judge.wants_sample(now, signs):
            self._is_sampling, self._asked_at = True, now
            tasks.start_soon(self._probe)
        self._run.recorder.summary.verdict = verdict
        if verdict.state == "progressing":
            self._said = ""
        if verdict.action == "warn" or (verdict.action == "kill" and self._run.settings.observe):
            self._announce(now, verdict)
        return verdict if verdict.action == "kill" and not self._run.settings.observe else None

    def _announce(self, now: float, verdict: Verdict) -> None:
        if verdict.action == "kill" and self._said == verdict.state:
            return
        self._run.recorder.log("verdict", at=now, verdict=verdict)
        will = "would" if self._run.settings.observe else "will"
        consequence = ""
        if verdict.action == "kill":
            self._said, consequence = verdict.state, "; would end the attempt now"
        elif verdict.seconds_left is not None:
            consequence = (
                f"; {will} end the attempt in {format_duration(verdict.seconds_left)} unless that changes"
            )
        self._run.announcer.warn(f"{verdict.state}: {verdict.reason}{consequence}")

    async def _take_sample(self) -> Sample:
        remote = Sample(())

        async def ask_others() -> None:
            nonlocal remote
            if self._run.others:
                remote = await self._run.others.sample()

        async with anyio.create_task_group() as tasks:
            tasks.start_soon(ask_others)
            here = await anyio.to_thread.run_sync(self._node().sample, abandon_on_cancel=True)
        return Sample((here, *remote.nodes), remote.missing)

    async def _probe(self, *, for_user: bool = False) -> None:
        with self._run.announcer.contained("probing"):
            sample = await self._take_sample()
            self._is_sampling = False
            if not for_user:
                self._sample = sample
                self._arrived.set()
            else:
                folder = self._run.recorder.folder
                with contextlib.suppress(OSError):
                    replace_file(
                        folder.stacks,
                        msgspec.json.encode(self._run.recorder.redact(group_stacks(sample))),
                    )
                    folder.stacks_request.unlink()

    def answer_request(self, tasks: TaskGroup) -> None:
        if not self._is_sampling and os.path.exists(self._run.recorder.folder.stacks_request):
            self._is_sampling = True
            tasks.start_soon(partial(self._probe, for_user=True))

    def _log(self, now: float, signs: Signs, sample: Sample | None, verdict: Verdict) -> None:
        """Enough for `replay` to reach the same verdicts, at a bounded size."""
        acts = verdict.action != "none" and verdict.state != self._said
        if sample:
            size = len(msgspec.json.encode(sample))
            if self._sample_bytes + size > _JOURNAL_ALLOWANCE + _JOURNAL_RATE * now and not acts:
                sample = None
            else:
                self._sample_bytes += size
        only_advanced = msgspec.structs.replace(signs, advanced_at=self._logged.advanced_at) == self._logged
        is_due = self._logged_pause or now - self._logged_at > max(_SIGNS_EVERY, min(now / 100, 300))
        if sample or acts or not only_advanced or (signs != self._logged and is_due):
            self._logged, self._logged_at, self._logged_pause = signs, now, sample is not None
            self._run.recorder.log("look", at=now, signs=signs, sample=sample)
