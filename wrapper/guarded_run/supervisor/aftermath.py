"""After an attempt: names the cause, chooses what follows, and makes a requeue."""

import os

import anyio
from msgspec.structs import replace

from guarded_run.causes import FROM_OUTSIDE, Cause
from guarded_run.cluster.roles import node_name
from guarded_run.commands.launch import Correction, Proposal
from guarded_run.judging.advice import advice_for
from guarded_run.judging.findings import Diagnosis
from guarded_run.planning.attempts import enter_diagnosis
from guarded_run.planning.policy import Plan, Situation, plan_next
from guarded_run.records.markdown import failure_line
from guarded_run.schedulers.protocol import Changes, Requeued, SchedulerError
from guarded_run.supervisor.attempt import LiveAttempt
from guarded_run.supervisor.run import Run

_SCHEDULERS_DOING = FROM_OUTSIDE | {Cause.NODE_FAILURE}
_OUR_TURN = 1.0  # a scheduler's TERM may reach the job before it reaches the guard


def _how_to_start(program: str) -> str:
    if " " in program:
        return "The command is not read by a shell: leave out the quotes, or write bash -c '...'."
    if "=" in program:
        return "Set the variable in front of guarded-run, or write env NAME=value COMMAND."
    if program.endswith((".py", ".sh")) and os.path.isfile(program):
        return f"Name its interpreter: {'python' if program.endswith('.py') else 'bash'} {program}"
    return "Check the program's name, its permissions and PATH."


class Aftermath:
    def __init__(self, run: Run) -> None:
        self._run = run
        self.changes = Changes()

    def would_restart(self, live: LiveAttempt) -> bool:
        """Judged from the output so far."""
        diagnosis = live.account.diagnose(exit_code=1)
        attempt = replace(live.record, exit_code=1)
        enter_diagnosis(attempt, diagnosis)
        attempts = [*self._run.attempts[:-1], attempt]
        proposal = self._run.relauncher.propose(diagnosis, attempts)
        return plan_next(attempts, self._situation(live, diagnosis, proposal)).action == "restart"

    async def decide(self, live: LiveAttempt) -> Plan:
        run, attempt = self._run, live.record
        diagnosis = await self._diagnose(live)
        enter_diagnosis(attempt, diagnosis)
        run.recorder.log("attempt-ended", at=live.ended_at, cause=attempt.cause, exit_code=attempt.exit_code)
        interruption = await run.interruptions.reason()
        if interruption and interruption.comes_back and diagnosis.cause is not Cause.NONE:
            self._remember(interruption.host, diagnosis)
            if interruption.host and not run.settings.observe:
                self.changes = Changes(exclude=self._excluded([interruption.host]))
            return Plan("requeue", "by the scheduler")
        if live.job.start_error:
            return Plan("stop", "the command could not be started")
        last_errors = [alarm for alarm in live.account.signs().alarms if alarm.uncaught or alarm.death]
        if diagnosis.cause is Cause.NONE and attempt.exit_code == 0 and last_errors:
            attempt.advice.append(
                "It exited 0, but no progress followed this error; a pipe without `set -o pipefail` "
                f"hides a failure: {last_errors[0].text}"
            )
        if diagnosis.cause is Cause.DID_NOT_RESUME and (before := run.attempts[-2]).cause not in FROM_OUTSIDE:
            attempt.advice.append(f"What had ended attempt {before.number}: {failure_line(before)}")
        has_failed = diagnosis.cause not in (Cause.NONE, Cause.CANCELLED)
        if has_failed and (run.relauncher.newest_checkpoint() or 0) > attempt.started_at:
            attempt.checkpointed = True
        proposal = run.relauncher.propose(diagnosis, run.attempts) if has_failed else Proposal()
        attempt.advice += proposal.advice
        plan = await self._choose(live, diagnosis, proposal)
        if run.settings.observe and plan.action in ("restart", "requeue"):
            attempt.advice += [f"Would change: {'  '.join(change.diff)}" for change in proposal.corrections]
            return Plan("stop", f"--observe; the guard would {plan.action} it")
        if plan.action in ("restart", "requeue"):
            run.relauncher.accept(proposal)
            attempt.corrections += proposal.corrections
        else:
            if attempt.cause is Cause.WALLTIME and run.resumes():
                attempt.advice = ["Run the command again to continue from its checkpoint."]
            attempt.corrections += [change for change in proposal.corrections if change.taken_back]
            resuming = run.relauncher.paste(resuming=True) if diagnosis.cause is not Cause.NONE else None
            run.recorder.summary.next_command = proposal.suggested_command or resuming
        return plan

    async def _diagnose(self, live: LiveAttempt) -> Diagnosis:
        run, ending, attempt = self._run, live.ending, live.record
        if error := live.job.start_error:
            advice: tuple[str, ...] = (_how_to_start(attempt.command[0]),)
            return Diagnosis(
                cause=Cause.ENVIRONMENT, headline=f"{attempt.command[0]}: {error}", advice=advice
            )
        # What the guard's own signals did to the exit code says nothing of the cause.
        exit_code = attempt.exit_code if ending.by == "job" else None if ending.verdict or ending.cause else 1
        diagnosis = live.account.diagnose(exit_code=exit_code, verdict=ending.verdict)
        cause, headline, host = await self._from_outside(live, diagnosis, exit_code)
        if cause and cause is not diagnosis.cause:
            advice = advice_for(cause, diagnosis.facts)
            diagnosis = Diagnosis(
                cause=cause, headline=headline, host=host, advice=advice, facts=diagnosis.facts
            )
        if diagnosis.cause in (Cause.NONE, *FROM_OUTSIDE):
            return diagnosis
        if diagnosis.rank is None:
            diagnosis = replace(diagnosis, rank=ending.rank)
        is_here = (
            not run.others
            and len(run.deadline.allocation.nodes) <= 1
            and (run.described.layout.nodes or 1) == 1
        )
        return replace(diagnosis, host=diagnosis.host or host or (node_name() if is_here else None))

    async def _from_outside(
        self, live: LiveAttempt, diagnosis: Diagnosis, exit_code: int | None
    ) -> tuple[Cause | None, str, str | None]:
        """The cause, headline and host where the guard or the scheduler knows better than the output."""
        run, ending, attempt = self._run, live.ending, live.record
        is_scheduled = run.scheduler.job_id is not None
        is_short = (attempt.last_step or 0) < (attempt.total_steps or 0)
        if is_scheduled and (exit_code != 0 or is_short):
            if ending.by != "signal" and not ending.cause and diagnosis.cause in _SCHEDULERS_DOING:
                with anyio.move_on_after(_OUR_TURN):
                    await run.interruptions.must_stop.wait()
            if not run.interruptions.signal:
                await run.deadline.refresh()
        # A job that is complete must not be requeued, whatever came after its end.
        at_last_step = attempt.global_steps and attempt.total_steps is not None and not is_short
        is_complete = exit_code == 0 and (live.account.progress.finished or at_last_step)
        interruption = await run.interruptions.reason()
        if interruption and run.interruptions.signal:
            if interruption.cause is Cause.CANCELLED or not is_complete:
                headline = f"the guard was sent {run.interruptions.signal.name}"
                return interruption.cause, headline, interruption.host
        elif not is_complete:
            if is_scheduled and run.deadline.allocation.preempted:
                return Cause.PREEMPTED, "the scheduler wants the nodes back", None
            # Its ranks may have got the scheduler's warning, saved and left.
            if exit_code == 0 and (requested := live.timekeeper.requested_stop()):
                return requested.cause, requested.headline, None
            if exit_code == 0 and live.was_warned and is_scheduled and is_short:
                return Cause.WALLTIME, "it left early on the scheduler's warning signal", None
        return ending.cause, ending.headline, ending.host

    def _situation(self, live: LiveAttempt, diagnosis: Diagnosis, proposal: Proposal) -> Situation:
        run, obstacle = self._run, None
        if live.unconfirmed:
            obstacle = f"ranks may be left on {', '.join(live.unconfirmed[:5])}"
        elif run.interruptions.signal or run.deadline.left() < run.deadline.margin:
            obstacle = "the allocation is about to end"
        return Situation(
            max_restarts=run.settings.max_restarts,
            max_requeues=run.settings.max_requeues,
            known_to_resume=run.declared_to_resume(),
            corrected=proposal.corrects,
            probable="probable" in diagnosis.facts,
            finished=live.account.progress.finished,
            restart_obstacle=obstacle or (run.others.restart_obstacle() if run.others else None),
            requeue_obstacle=run.requeue_obstacle(),
        )

    async def _choose(self, live: LiveAttempt, diagnosis: Diagnosis, proposal: Proposal) -> Plan:
        run, attempt = self._run, live.record
        situation = self._situation(live, diagnosis, proposal)
        plan = plan_next(run.attempts, situation)
        suspects = list(live.unconfirmed)
        if plan.action == "restart" and (faults := await self._faults()):
            found = "; ".join(f"{host}: {fault}" for host, fault in list(faults.items())[:3])
            situation = replace(situation, restart_obstacle=f"a node is unfit ({found})")
            plan = plan_next(run.attempts, situation)
            suspects += faults
            for host, fault in faults.items():
                self._remember(host, replace(diagnosis, headline=fault))
        if plan.without_node or attempt.cause in (Cause.GPU_HARDWARE, Cause.NODE_FAILURE):
            self._remember(attempt.host, diagnosis)
            suspects.insert(0, attempt.host or "")
        if plan.action != "requeue":
            return plan
        self.changes = Changes(exclude=self._excluded(suspects), more_memory=plan.more_memory)
        try:
            obstacle = await anyio.to_thread.run_sync(
                run.scheduler.requeue_obstacle, run.recorder.folder.path, attempt.cause, self.changes
            )
        except SchedulerError as error:
            obstacle = str(error)
        if obstacle is None:
            return plan
        plan = plan_next(run.attempts, replace(situation, requeue_obstacle=obstacle))
        run.recorder.state.requeue_refused = plan.action == "stop"
        return plan

    async def _faults(self) -> dict[str, str]:
        from guarded_run.cluster.this_node import ThisNode

        run = self._run
        # Steps show that the declared GPUs were there.
        had_them = run.scheduler.job_id is not None and run.attempts[-1].last_step
        gpus = run.described.layout.gpus_per_node if had_them else None
        faults = await run.others.faults(gpus) if run.others else {}
        if fault := await anyio.to_thread.run_sync(ThisNode.fault, run.recorder.folder.path, gpus):
            faults[node_name()] = fault
        return faults

    def _remember(self, host: str | None, diagnosis: Diagnosis) -> None:
        from guarded_run.schedulers.bad_nodes import BadNodes, cluster_name

        run = self._run
        if (node := run.deadline.allocation.node_named(host)) and not run.settings.observe:
            with run.announcer.contained("remembering a bad node"):
                reason = run.recorder.redact(f"{diagnosis.cause}: {diagnosis.headline}")
                BadNodes(cluster_name(os.environ)).remember(node, reason)

    def _excluded(self, suspects: list[str]) -> tuple[str, ...]:
        from guarded_run.schedulers.bad_nodes import BadNodes, cluster_name

        nodes = filter(None, map(self._run.deadline.allocation.node_named, suspects))
        return tuple(dict.fromkeys([*nodes, *BadNodes(cluster_name(os.environ)).current()]))

    async def requeue(self) -> Requeued:
        """Raises SchedulerError."""
        run, attempt = self._run, self._run.attempts[-1]
        done = await anyio.to_thread.run_sync(
            run.scheduler.requeue, run.recorder.folder.path, attempt.cause, self.changes
        )
        if done.changed:
            reason = (
                f"requeued {attempt.reason}"
                if attempt.reason
                else "requeued without the remembered bad nodes"
            )
            attempt.corrections.append(Correction(name="requeue", reason=reason, diff=done.changed))
            run.announcer.say("\n".join(f"  {line}" for line in done.changed))
        if done.note:
            run.announcer.note(done.note)
        return done
