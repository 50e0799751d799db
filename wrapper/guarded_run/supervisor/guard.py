"""A run's course in one allocation: attempts, and what follows each."""

import contextlib
import os

import anyio

from guarded_run.causes import Cause
from guarded_run.commands.launch import Launch
from guarded_run.durations import format_duration
from guarded_run.errors import EXIT_GAVE_UP, EXIT_RUN_AGAIN
from guarded_run.planning.budgets import INTERRUPTIONS
from guarded_run.planning.policy import Plan
from guarded_run.planning.resuming import NOT_KNOWN_TO_RESUME, Resumption, left_early
from guarded_run.records.markdown import failure_line
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.summary import Attempt, Outcome
from guarded_run.supervisor.aftermath import Aftermath
from guarded_run.supervisor.attempt import LiveAttempt
from guarded_run.supervisor.cleanup import clean_up
from guarded_run.supervisor.run import Run

_KILLED = 137
_NOTIFICATIONS = 10.0
_REQUEUES_TERM = 60.0


class Supervisor:
    def __init__(self, run: Run) -> None:
        self._run = run
        self._aftermath = Aftermath(run)

    async def supervise(self) -> None:
        """Leaves the outcome and the exit code in the summary."""
        run = self._run
        plan = Plan("restart")
        while plan.action == "restart":
            with anyio.move_on_after(plan.delay):
                await run.interruptions.must_stop.wait()
            launch = self._next_launch()
            if interruption := await run.interruptions.reason():
                await self._conclude(
                    "requeued" if interruption.comes_back else "cancelled", self._signalled_code()
                )
                return
            if launch is None:
                await self._conclude("failed", EXIT_GAVE_UP)
                return
            if launch.resume and run.attempts:
                run.attempts[-1].corrections.append(launch.resume)
                run.announcer.say("\n  ".join([launch.resume.reason, *launch.resume.diff]))
            live = LiveAttempt(run, launch, self._aftermath.would_restart)
            await live.run()
            plan = (
                Plan("finish")
                if live.record.exit_code == 0
                else Plan("stop", "the guard had an internal error")
            )
            with run.announcer.contained("deciding what follows"):
                plan = await self._aftermath.decide(live)
            self._announce(live.record, plan)
        await self._end(live.record, plan)

    def _next_launch(self) -> Launch | None:
        """None where launching could cost a checkpoint."""
        run = self._run
        as_given = Launch(tuple(run.recorder.state.command))
        if run.settings.observe:
            return as_given
        with run.announcer.contained("preparing the command"):
            launch = run.relauncher.launch(run.attempts)
            if not run.attempts or run.safe_to_rerun():
                return launch
            # The scheduler ran it again unasked. Without a counter to check, an overwrite would go unnoticed.
            has_checkpoint = run.relauncher.has_checkpoint()
            has_saved = has_checkpoint or any(attempt.checkpointed for attempt in run.attempts)
            is_our_unit = "NOTIFY_SOCKET" in os.environ
            if is_our_unit or (has_saved and not Resumption(run.attempts, has_checkpoint).checkpoint_at_risk):
                run.attempts[-1].action, run.attempts[-1].reason = "stop", NOT_KNOWN_TO_RESUME
                run.announcer.say(f"not running it again: {NOT_KNOWN_TO_RESUME}")
                return None
            run.announcer.note(f"the scheduler has started the job again, and {NOT_KNOWN_TO_RESUME}")
            return launch
        return None if run.attempts else as_given

    def _announce(self, attempt: Attempt, plan: Plan) -> None:
        run = self._run
        attempt.action, attempt.reason = plan.action, plan.reason
        run.recorder.summary.verdict = None
        run.recorder.log("plan", action=plan.action, reason=plan.reason)
        if plan.action == "finish":
            if left_early(attempt):
                run.announcer.note(f"the job exited 0 at step {attempt.last_step} of {attempt.total_steps}")
            return
        failure = (
            failure_line(attempt) if attempt.cause is not Cause.NONE else f"exit code {attempt.exit_code}"
        )
        lines = [f"attempt {attempt.number} ended: {failure}"]
        for correction in attempt.corrections:
            lines += [f"{'taking back' if correction.taken_back else 'correcting'}: {correction.reason}"]
            lines += [f"  {line}" for line in correction.diff]
        if plan.action == "restart":
            lines.append(f"restarting{f' in {format_duration(plan.delay)}' if plan.delay else ''}")
            has_saved = any(each.checkpointed or each.resumed for each in run.attempts)
            if attempt.last_step and not has_saved:
                lines[-1] += "; no checkpoint was seen, so its steps may be done again"
        elif plan.action == "requeue":
            lines.append(f"requeueing {plan.reason}".strip())
        elif attempt.cause is not Cause.CANCELLED:
            lines += [f"not running it again: {plan.reason}", *attempt.advice[:3]]
        text = "\n".join(lines)
        run.announcer.say(text)
        run.publish()
        if plan.action != "stop":
            run.announcer.notify(plan.action, text)

    def _signalled_code(self) -> int:
        return 128 + (self._run.interruptions.signal or 15)

    async def _end(self, attempt: Attempt, plan: Plan) -> None:
        run = self._run
        run.cleaned_up &= attempt.ended_by != "job"  # it has written more since a clean-up in the margin
        is_out_of_time = attempt.cause in INTERRUPTIONS or run.deadline.left() < run.deadline.margin
        if plan.action == "finish":
            run.recorder.summary.next_command = run.relauncher.paste()
            await self._conclude("succeeded", 0)
        elif plan.action == "requeue":
            await self._requeue(attempt)
        elif attempt.cause is Cause.CANCELLED:
            is_own = attempt.exit_code is not None and (
                attempt.ended_by == "job" or attempt.exit_code not in (0, _KILLED)
            )
            await self._conclude("cancelled", attempt.exit_code or 0 if is_own else self._signalled_code())
        elif is_out_of_time and run.recorder.state.requeue_refused:
            await self._conclude("stopped", EXIT_RUN_AGAIN)
        else:
            code = attempt.exit_code if attempt.ended_by == "job" else None
            await self._conclude(
                "stopped" if attempt.cause in INTERRUPTIONS else "failed", code or EXIT_GAVE_UP
            )

    async def _requeue(self, attempt: Attempt) -> None:
        run = self._run
        # All is written first: the requeue ends this process within moments.
        await self._conclude("requeued", EXIT_RUN_AGAIN)
        await anyio.to_thread.run_sync(
            run.announcer.close, min(_NOTIFICATIONS, max(run.deadline.left() / 4, 0))
        )
        await anyio.to_thread.run_sync(run.console.drain, 1)
        interruption = await run.interruptions.reason()
        if interruption and interruption.comes_back:
            if self._aftermath.changes.exclude:  # an adapter never requeues twice, but applies the changes
                with contextlib.suppress(SchedulerError):
                    await self._aftermath.requeue()
                run.publish()
            return
        if interruption is None or interruption.cause is not Cause.CANCELLED:
            try:
                done = await self._aftermath.requeue()
            except SchedulerError as error:
                attempt.action, attempt.reason = "stop", f"the requeue failed: {error}"
                run.recorder.state.requeue_refused = True
                run.announcer.warn(attempt.reason)
                self._record("stopped", EXIT_RUN_AGAIN)
                return
            if not done.cancelled:
                self._record("requeued", done.exit_code)
                # Were the guard to exit first, the script's next lines would run as if training were over.
                with anyio.move_on_after(_REQUEUES_TERM if done.term_follows else 0):
                    await run.interruptions.must_stop.wait()
                return
        attempt.action, attempt.reason = "stop", "it was cancelled"
        self._record("cancelled", self._signalled_code())

    def _record(self, outcome: Outcome, exit_code: int) -> None:
        recorder = self._run.recorder
        recorder.summary.outcome, recorder.summary.exit_code = outcome, exit_code
        self._run.publish()

    async def _conclude(self, outcome: Outcome, exit_code: int) -> None:
        run = self._run
        run.announcer.service.stopping()
        if run.console.dropped:
            run.announcer.note(f"{run.console.dropped} bytes of output were dropped: nobody read them")
        self._record(outcome, exit_code)
        if run.settings.cleanup and not run.recorder.silenced:
            with run.announcer.contained("cleaning up"):
                await clean_up(run)
            run.publish()
        run.recorder.log("finished", outcome=outcome, exit_code=exit_code)
        if run.recorder.write_error:
            run.announcer.say(f"{outcome}; the records could not be written: {run.recorder.write_error}")
        elif outcome != "succeeded" or len(run.attempts) > 1:
            run.announcer.say(f"{outcome}; the summary is in {run.recorder.folder.summary_md}")
        if outcome == "succeeded":
            run.announcer.notify("finished", f"succeeded at attempt {run.attempts[-1].number}")
        elif outcome in ("failed", "stopped"):
            last = run.attempts[-1]
            run.announcer.notify("gave-up", "\n".join([failure_line(last), last.reason, *last.advice[:3]]))
