"""What follows the end of an attempt."""

from collections.abc import Callable, Iterator, Sequence

from msgspec import Struct

from guarded_run.causes import Cause
from guarded_run.durations import format_duration
from guarded_run.planning.budgets import INTERRUPTIONS, MOST_CONTINUATIONS, Spent
from guarded_run.planning.resuming import NOT_KNOWN_TO_RESUME, got_further, safe_to_rerun, work_at_stake
from guarded_run.summary import Action, Attempt


class Situation(Struct, frozen=True, kw_only=True):
    max_restarts: int
    max_requeues: int
    known_to_resume: bool = False
    corrected: bool = False  # a correction is on offer
    probable: bool = False  # the cause is only the likeliest one, as memory is for a bare SIGKILL
    finished: bool = False  # training was complete
    restart_obstacle: str | None = None  # why the job cannot go on in this allocation
    requeue_obstacle: str | None = None


class Plan(Struct, frozen=True):
    action: Action
    reason: str = ""
    delay: float = 0.0
    without_node: bool = False
    more_memory: bool = False


class _Case(Struct):
    attempt: Attempt
    situation: Situation
    repeats: list[Attempt]  # earlier failures with the same cause


# A response yields plans, best first. The first that budgets and circumstances allow is taken.
_Response = Callable[[_Case], Iterator[Plan]]
_RESTART = Plan("restart")
_UNEXPLAINED = {Cause.USER_ERROR, Cause.UNKNOWN}  # one error, whether or not its message got through


def _restart(case: _Case) -> Iterator[Plan]:
    yield _RESTART
    yield Plan("requeue")


def _back_off(case: _Case) -> Iterator[Plan]:
    yield Plan("restart", delay=min(2.0 * 5 ** min(len(case.repeats), 4), 300))
    yield Plan("requeue")


def _if_corrected(case: _Case) -> Iterator[Plan]:
    if case.situation.corrected:
        yield _RESTART
    else:
        yield Plan("stop", "the same command would fail again, and no safe correction is left")


def _more_memory(case: _Case) -> Iterator[Plan]:
    first_kill = case.attempt.cause is Cause.HOST_OOM and not case.repeats
    if case.situation.corrected or (first_kill and case.situation.probable):
        yield _RESTART
    yield Plan("requeue", "with more memory", more_memory=True)
    if first_kill or (case.attempt.cause is Cause.HOST_OOM and got_further(case.attempt, case.repeats[-1])):
        yield _RESTART  # a leak starts from nothing again


def _other_node(case: _Case) -> Iterator[Plan]:
    yield Plan("requeue", "without the faulty node", without_node=True)


def _once(case: _Case) -> Iterator[Plan]:
    if not case.repeats:
        yield _RESTART
    elif len(case.repeats) == 1 and case.attempt.host and case.attempt.host == case.repeats[0].host:
        yield Plan("requeue", "without the node where it happened twice", without_node=True)
    else:
        yield Plan("stop", "it happened again after a restart")


def _after_progress(case: _Case) -> Iterator[Plan]:
    if case.attempt.first_step_at is None:
        yield Plan("stop", "it failed before any step, so a retry would fail too")
    elif case.repeats and not got_further(case.attempt, case.repeats[-1]):
        yield Plan("stop", "the error came back, no further on")
    else:
        yield _RESTART


def _stop(case: _Case) -> Iterator[Plan]:
    yield Plan("stop", "a retry cannot help")


def _continue_later(case: _Case) -> Iterator[Plan]:
    yield Plan("requeue")


_RESPONSES: dict[Cause, _Response] = {
    Cause.STALL: _restart,
    Cause.COLLECTIVE_TIMEOUT: _restart,
    Cause.NETWORK: _back_off,
    Cause.RENDEZVOUS: _back_off,
    Cause.STORAGE_IO: _back_off,
    Cause.REMOTE_SERVICE: _back_off,
    Cause.PORT_IN_USE: _if_corrected,
    Cause.GPU_MAPPING: _if_corrected,
    Cause.GPU_OOM: _if_corrected,
    Cause.OPEN_FILES: _if_corrected,
    Cause.HOST_OOM: _more_memory,
    Cause.SHM_EXHAUSTED: _more_memory,
    Cause.GPU_HARDWARE: _other_node,
    Cause.NODE_FAILURE: _other_node,
    Cause.CUDA_ERROR: _once,
    Cause.NATIVE_CRASH: _once,
    Cause.USER_ERROR: _after_progress,
    Cause.UNKNOWN: _after_progress,
    Cause.ENVIRONMENT: _stop,
    Cause.DISK_FULL: _stop,
    Cause.CHECKPOINT_CORRUPT: _stop,
    Cause.DID_NOT_RESUME: _stop,
    Cause.NUMERICS: _stop,
    Cause.WALLTIME: _continue_later,
    Cause.PREEMPTED: _continue_later,
}


def plan_next(attempts: Sequence[Attempt], situation: Situation) -> Plan:
    """`attempts[-1]` has just ended. Should a requeue prove impossible, ask again with its obstacle."""
    attempt = attempts[-1]
    if attempt.cause is Cause.NONE and attempt.exit_code == 0:
        return Plan("finish")
    if attempt.cause is Cause.CANCELLED:
        return Plan("stop", "it was cancelled")
    if attempt.cause is Cause.NONE or (situation.finished and attempt.cause not in INTERRUPTIONS):
        return Plan("stop", "training had already finished")

    spent = Spent(attempts)
    alike = _UNEXPLAINED if attempt.cause in _UNEXPLAINED else {attempt.cause}
    case = _Case(attempt, situation, [failure for failure in spent.failures if failure.cause in alike])
    plans = list(_RESPONSES[attempt.cause](case))
    if situation.corrected and plans[0].action == "stop" and attempt.cause is not Cause.DID_NOT_RESUME:
        plans.insert(0, _RESTART)  # a user's own correction may cure what no retry would
    if plans[0].action == "stop":
        return plans[0]
    now = attempt.ended_at or attempt.started_at
    if not safe_to_rerun(attempts, situation.known_to_resume, now):
        at_stake = format_duration(work_at_stake(attempts, now))
        return Plan("stop", f"{at_stake} of work is at stake, and {NOT_KNOWN_TO_RESUME}")
    if situation.restart_obstacle and _RESTART in plans:
        plans.append(Plan("requeue"))

    obstacles = []
    for plan in plans:
        if (obstacle := _obstacle(plan, spent, situation)) is None:
            return plan
        obstacles.append(obstacle)
    return Plan("stop", "; ".join(dict.fromkeys(obstacles)))


def _obstacle(plan: Plan, spent: Spent, situation: Situation) -> str | None:
    if plan.action == "restart":
        if spent.restarts >= situation.max_restarts:
            return f"no restart is left (--max-restarts {situation.max_restarts})"
        return situation.restart_obstacle
    if situation.requeue_obstacle:
        return f"it cannot be requeued: {situation.requeue_obstacle}"
    if spent.is_continuation:
        return (
            f"it was requeued {MOST_CONTINUATIONS} times"
            if spent.continuations >= MOST_CONTINUATIONS
            else None
        )
    if spent.requeues >= situation.max_requeues:
        return f"no requeue is left (--max-requeues {situation.max_requeues})"
    return None
