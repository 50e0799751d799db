"""One attempt, from its launch until none of its processes is left."""

import contextlib
import os
import signal
import time
from collections.abc import Awaitable, Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

import anyio
from anyio.abc import TaskGroup
from msgspec.structs import replace

from guarded_run.causes import Cause
from guarded_run.cluster.roles import exit_line
from guarded_run.commands.launch import Launch
from guarded_run.process.grace import AT_ONCE, CANCELLED
from guarded_run.process.job import Job
from guarded_run.summary import Attempt
from guarded_run.supervisor.cleanup import clean_up
from guarded_run.supervisor.clock import AttemptClock
from guarded_run.supervisor.ending import Ending
from guarded_run.supervisor.environment import job_environment
from guarded_run.supervisor.halting import Halt
from guarded_run.supervisor.listener import Listener
from guarded_run.supervisor.lookout import Lookout
from guarded_run.supervisor.run import Run
from guarded_run.supervisor.timekeeper import Timekeeper
from guarded_run.supervisor.tracker import Tracker

if TYPE_CHECKING:
    from guarded_run.cluster.this_node import ThisNode

_TICK = 0.25
_CALM_TICK = 1.0
_TEARDOWN = 10.0
_CHORES_EVERY = 0.9


class LiveAttempt:
    def __init__(self, run: Run, launch: Launch, would_restart: Callable[["LiveAttempt"], bool]) -> None:
        self._run, self._launch, self._would_restart = run, launch, would_restart
        number = run.attempts[-1].number + 1 if run.attempts else 1
        self.record = Attempt(
            number=number, command=list(launch.argv), job_id=run.scheduler.job_id, started_at=time.time()
        )
        run.attempts.append(self.record)
        self._tag = os.urandom(12).hex()
        self._clock = AttemptClock()
        self._tracker = Tracker(run, self.record, self._clock)
        self._listener = Listener(run, number, self._clock, self._on_read)
        self._listener.is_urgent = self._tracker.awaits_first_step
        self._lookout = Lookout(run, lambda: self._node)
        self.timekeeper = Timekeeper(run)
        self._bugs_before = run.announcer.bugs
        self._death_told = anyio.Event()
        self._judge_after = 0.0
        self._ended = anyio.Event()
        self.account = self._listener.account
        self.ending = Ending("job")
        self.was_warned = False  # by a USR1 or USR2 that its ranks caught
        self.ended_at = 0.0  # on the attempt's clock
        self.unconfirmed: list[str] = []  # hosts that may still have ranks

    @cached_property
    def _node(self) -> "ThisNode":
        from guarded_run.cluster.this_node import ThisNode  # a short, healthy job never needs the probes

        return ThisNode(self._tag, self.job.keeper_pid, search=self._run.role.guards == 1)

    async def run(self) -> None:
        run = self._run
        variables = {
            "GUARDED_RUN_TAG": self._tag,
            "GUARDED_RUN_ATTEMPT": str(self.record.number),
            "GUARDED_RUN_DIR": str(run.recorder.folder.path),
            **({"GUARDED_RUN_DEADLINE": str(int(end))} if (end := run.deadline.epoch) else {}),
        }
        run.publish()
        if run.others:
            run.others.begin(variables | self._listener.variables, run.recorder.state.history)
        environ = job_environment(
            self._launch, variables | self._listener.variables, run.recorder.folder.path
        )
        self.job = Job(self._launch.argv, environ, run.console, self._launch.open_files)
        run.interruptions.forward = self._forward
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(self.job.watch)
                self._start(tasks, "reading the output", partial(self._listener.follow_pipes, self.job.relay))
                self._start(tasks, "tailing files", self._listener.follow_files)
                tasks.start_soon(self._await_exit)
                tasks.start_soon(self._await_signal)
                self._start(tasks, "weighing a rank's death", self._await_death)
                self._start(tasks, "watching the other nodes", self._await_follower)
                self._start(tasks, "watching the job", partial(self._tick_forever, tasks))
                await self._ended.wait()
                with run.announcer.contained("stopping the job"):
                    halt = Halt(run, self.job, lambda: self._node, self.account, self.ending)
                    self.unconfirmed = await halt.carry_out()
                await anyio.to_thread.run_sync(self.job.relay.finish)
                tasks.cancel_scope.cancel()
        finally:
            run.interruptions.forward = None
            self.job.close()
        await self._close_record()

    def _start(self, tasks: TaskGroup, activity: str, work: Callable[[], Awaitable[None]]) -> None:
        async def contained() -> None:
            with self._run.announcer.contained(activity):
                await work()

        tasks.start_soon(contained)

    def _end(self, ending: Ending | None) -> None:
        if ending is None or self._ended.is_set():
            return
        if ending.by == "guard" and self._run.settings.observe:
            self._run.announcer.note(f"would end the attempt: {ending.cause}: {ending.headline}")
            return
        # With other nodes the ranks must go first: they cannot always be reached without their launcher.
        if ending.cause is Cause.DID_NOT_RESUME and not self._run.others:
            self._node.kill_now()
        if ending.by == "guard" and ending.headline:
            self._run.announcer.say(f"{ending.headline}; stopping the job")
        if ending.verdict or (ending.by == "guard" and ending.cause):
            self.account.stopping()  # what our own signals provoke is no evidence
        self.ending = ending
        self._ended.set()

    async def _await_exit(self) -> None:
        await self.job.exited.wait()
        if self.job.exit_code is None:
            self._end(Ending("signal", Cause.CANCELLED, "the guard's keeper process was killed", CANCELLED))
        if self.job.exit_code == 0 and self._run.others:
            await self._run.others.completion()
        elif self.job.exit_code and self._run.role.guards > 1 and not self._ended.is_set():
            await self._listener.add_last_line(self.job.relay, exit_line(self._run.role, self.job.exit_code))
        self._end(Ending("job"))

    async def _await_follower(self) -> None:
        if self._run.others:
            host, exit_code, signalled, rank = await self._run.others.failure()
            if signalled:
                self._end(Ending("signal", Cause.CANCELLED, f"the guard on {host} was sent TERM", CANCELLED))
            elif exit_code is None:
                self._end(Ending("guard", Cause.NODE_FAILURE, f"the guard on {host} is lost", host=host))
            elif not self._run.settings.observe:
                self._end(Ending("job", host=host, rank=rank, exit_code=exit_code))

    async def _await_signal(self) -> None:
        interruptions = self._run.interruptions
        await interruptions.must_stop.wait()
        reason = await interruptions.reason()
        assert reason and interruptions.signal
        # KILL may follow within seconds, so the record comes first.
        summary = self._run.recorder.summary
        self.record.cause, self.record.ended_by = reason.cause, "signal"
        if reason.cause is Cause.CANCELLED or reason.comes_back:
            summary.outcome = "requeued" if reason.comes_back else "cancelled"
        self._run.publish()
        self._end(Ending("signal", reason.cause, grace=replace(CANCELLED, signal=interruptions.signal)))
        await interruptions.must_hurry.wait()
        await anyio.to_thread.run_sync(self._node.sweep, AT_ONCE)

    async def _forward(self, number: signal.Signals) -> None:
        """USR1 and USR2 go to the ranks that catch them. A scheduler's warning must not kill the job."""
        with self._run.announcer.contained("passing on a signal"):
            caught = await anyio.to_thread.run_sync(
                partial(self._node.signal_ranks, number, only_if_caught=True)
            )
            if self._run.others:
                caught |= await self._run.others.signal_ranks(number, only_if_caught=True)
            self.was_warned |= caught
            if (
                not caught
                and self._run.scheduler.job_id is None
                and self.job.pid
                and not self.job.exited.is_set()
            ):
                with contextlib.suppress(ProcessLookupError):
                    os.kill(self.job.pid, number)

    def _on_read(self) -> None:
        if self._ended.is_set():
            return
        self._end(self._tracker.trouble(self.account.progress))
        if self.account.progress.first_step is not None:
            self._listener.is_urgent = False
        if not self._death_told.is_set() and any(alarm.death for alarm in self.account.signs().alarms):
            self._death_told.set()

    async def _await_death(self) -> None:
        """A doomed launcher's teardown is skipped, unless its exit code is to be the run's."""
        await self._death_told.wait()
        self._judge_after = self._clock.now() + _TEARDOWN
        if self._run.described.ends_with_a_rank and not self._run.settings.observe:
            # A message alone ends nothing: a rank can print a launcher's words.
            if await anyio.to_thread.run_sync(self._node.has_ranks):
                return
            await self._listener.catch_up(self.job.relay)
            self._tracker.update(self.account.progress)
            if self._would_restart(self):
                self._end(Ending("guard"))

    def _tick_length(self) -> float:
        """Waking up is most of what a quiet guard costs, so it sleeps until the next look is due."""
        run = self._run
        if run.others or self._listener.is_urgent or self._ended.is_set():
            return _TICK
        due_in = min(self._lookout.judge.next_look - self._clock.now(), run.deadline.left() / 20)
        return min(max(due_in, _TICK), _CALM_TICK)

    async def _tick_forever(self, tasks: TaskGroup) -> None:
        run, chores_at = self._run, 0.0
        while True:
            await self._lookout.rest(self._tick_length())
            now = self._clock.now()
            run.announcer.service.watchdog()
            with run.announcer.contained("keeping the records"):
                self._listener.read_other_nodes()
                self.account.settle(now)
                self._on_read()
                self._tracker.update(self.account.progress)
                if now >= chores_at:
                    chores_at = now + min(_CHORES_EVERY, run.deadline.left() / 20)
                    await self._do_chores(now, tasks)
            # After a bug the account may have missed progress, and a pause proves nothing.
            if not self._ended.is_set() and run.announcer.bugs == self._bugs_before:
                with run.announcer.contained("judging the job"):
                    await self._judge(now, tasks)

    async def _judge(self, now: float, tasks: TaskGroup) -> None:
        signs = self.account.signs()
        self._run.interruptions.at_prompt = signs.at_prompt
        if (verdict := self._lookout.look(now, signs, tasks)) and now >= self._judge_after:
            await self._listener.catch_up(self.job.relay)
            if self.account.signs().advanced_at == signs.advanced_at:
                self._run.recorder.log("verdict", at=now, verdict=verdict)
                self._run.announcer.say(f"{verdict.state}: {verdict.reason}; ending the attempt")
                self._end(Ending("guard", verdict=verdict))

    async def _do_chores(self, now: float, tasks: TaskGroup) -> None:
        run = self._run
        if run.deadline.allocation.superseded or (run.lock and run.lock.was_taken_over()):
            run.recorder.silenced = True
            self._end(Ending("signal", Cause.CANCELLED, "the job runs again elsewhere", AT_ONCE))
        self.record.in_startup = self._lookout.judge.in_startup
        self._lookout.revise_limits(self.account.signs())
        self._lookout.answer_request(tasks)
        self._tracker.keep_current(self.account.progress)
        self._end(
            self.timekeeper.requested_stop() or await self.timekeeper.due_stop(now, self.account.progress)
        )
        if self.timekeeper.cleanup_is_due and not run.cleaned_up:
            self._start(tasks, "cleaning up", partial(clean_up, run))

    async def _close_record(self) -> None:
        record = self.record
        with self._run.announcer.contained("reading the output"):
            await self._listener.catch_up(self.job.relay)
            self.account.close(self._clock.now())
            self._tracker.update(self.account.progress, final=True)
            if self.ending.by == "job" and (trouble := self._tracker.trouble(self.account.progress)):
                self._run.announcer.note(trouble.headline)
            record.world_size = self.account.signs().world_size
        record.in_startup = self._lookout.judge.in_startup
        record.exit_code = self.ending.exit_code or self.job.exit_code
        record.ended_by, record.ended_at = self.ending.by, time.time()
        if self.ending.verdict:
            record.stacks = list(self.ending.verdict.stacks)
        self.ended_at = self._clock.now()
