"""Picks, among a failed job's errors, the one that the others follow from."""

import re
from collections.abc import Callable, Sequence

from guarded_run.causes import Cause
from guarded_run.judging.incidents import EXCEPTION, Incident, Strength
from guarded_run.reading.exits import ABORTED
from guarded_run.reading.origins import Speaker

_NEARBY = 40  # lines

_BLOCKED = {Cause.COLLECTIVE_TIMEOUT, Cause.NETWORK, Cause.RENDEZVOUS, Cause.STALL}
_VAGUE = {*_BLOCKED, Cause.NATIVE_CRASH, Cause.USER_ERROR, Cause.UNKNOWN}
# A cause also explains these others when it is printed after them.
_EXPLAINS: dict[Cause, set[Cause]] = {
    Cause.GPU_HARDWARE: {*_VAGUE, Cause.CUDA_ERROR, Cause.GPU_MAPPING, Cause.ENVIRONMENT},
    Cause.NODE_FAILURE: {*_BLOCKED, Cause.UNKNOWN, Cause.CUDA_ERROR, Cause.NATIVE_CRASH},
    Cause.PREEMPTED: {*_BLOCKED, Cause.NODE_FAILURE, Cause.CANCELLED},
    Cause.HOST_OOM: {*_VAGUE, Cause.NODE_FAILURE},
    Cause.DISK_FULL: {*_VAGUE, Cause.CHECKPOINT_CORRUPT, Cause.STORAGE_IO},
    Cause.SHM_EXHAUSTED: {*_VAGUE, Cause.DISK_FULL},
    Cause.OPEN_FILES: {*_VAGUE, Cause.SHM_EXHAUSTED},
    Cause.GPU_OOM: {Cause.NETWORK, Cause.NATIVE_CRASH, Cause.CUDA_ERROR},
    Cause.GPU_MAPPING: {*_BLOCKED, Cause.NATIVE_CRASH},
    Cause.PORT_IN_USE: _BLOCKED,
}
# Libraries print these and go on, for each optional import and each request that they retry.
_OFTEN_CAUGHT = {Cause.USER_ERROR, Cause.ENVIRONMENT, Cause.REMOTE_SERVICE, Cause.NUMERICS}
_TEARDOWN = {Cause.NETWORK, Cause.RENDEZVOUS, Cause.NATIVE_CRASH, Cause.UNKNOWN, Cause.CANCELLED}

RankOf = Callable[[Speaker], int | None]


def is_teardown_noise(incident: Incident) -> bool:
    """Whether it means nothing once training is complete."""
    return incident.cause in _TEARDOWN or incident.strength < Strength.UNCAUGHT


def shows_failure(incident: Incident, lines_after: int) -> bool:
    """For a log whose exit code is not known."""
    if incident.strength is Strength.PRINTED and "Warning: " in incident.message:
        return False  # it may explain a later error, or the job went on without a GPU
    if incident.strength is Strength.PRINTED:
        return lines_after <= (5 * _NEARBY if incident.frames else _NEARBY)
    return incident.strength > Strength.PRINTED


def root_of(incidents: Sequence[Incident], rank_of: RankOf) -> Incident | None:
    incidents = _in_order(incidents)
    outside = next((i for i in incidents if i.rule.level == "outside" and i.rule.role == "cause"), None)
    causes = [i for i in incidents if i.rule.role == "cause" and _may_be_root(i, incidents, outside)]
    cancel = next(
        (i for i in incidents if i.cause is Cause.CANCELLED and i.strength > Strength.WARNING), None
    )
    if cancel and not outside and not any(_is_firm_before(i, cancel, incidents) for i in incidents):
        # Whatever breaks while a job is being stopped is not why it stopped.
        nearby = [i for i in causes if _is_just_before(i, cancel) and i.cause not in _OFTEN_CAUGHT]
        return nearby[0] if nearby else cancel
    crashes = [i for i in incidents if _is_crash(i)]
    if not causes or (crashes and not any(i.strength >= Strength.UNCAUGHT for i in causes)):
        # Nothing before the crash ended a process, so only what came just before it can be its reason.
        causes = [i for i in causes if i.cause not in _OFTEN_CAUGHT and not _is_long_before(i, crashes[0])]
    if causes:
        return _deepest(causes, incidents)
    return _without_clear_cause(incidents, crashes, rank_of)


def _in_order(incidents: Sequence[Incident]) -> list[Incident]:
    """Files that are read at the same time have no order. The one that starts with a wait comes last."""
    first: dict[object, Incident] = {}
    for incident in incidents:
        if incident.strength > Strength.WARNING:
            first.setdefault(incident.source, incident)
    if len(first) < 2 or len({incident.at for incident in incidents}) > 1:
        return list(incidents)
    waited = {source for source, i in first.items() if i.cause in _BLOCKED or i.rule.role != "cause"}
    return sorted(incidents, key=lambda incident: incident.source in waited)


def _is_firm_before(incident: Incident, other: Incident, incidents: Sequence[Incident]) -> bool:
    return incident.strength >= Strength.UNCAUGHT and incidents.index(incident) < incidents.index(other)


def _is_just_before(incident: Incident, other: Incident) -> bool:
    return incident.source == other.source and incident.line < other.line <= incident.last_line + _NEARBY


def _is_long_before(incident: Incident, other: Incident) -> bool:
    if incident.source == other.source and other.line - incident.last_line > 10 * _NEARBY:
        return True
    return other.at - incident.at > 120


def _is_crash(incident: Incident) -> bool:
    is_signal = incident.cause in (Cause.HOST_OOM, Cause.NATIVE_CRASH)
    return is_signal and incident.exit_code not in (None, ABORTED)


def _may_be_root(incident: Incident, incidents: Sequence[Incident], outside: Incident | None) -> bool:
    if incident.rule.level == "outside":
        return True
    if incident.strength is Strength.WARNING:
        return False
    if outside and incidents.index(incident) > incidents.index(outside):
        return outside.cause is Cause.NODE_FAILURE and incident.cause is Cause.GPU_HARDWARE
    if incident.strength >= Strength.UNCAUGHT:
        return True
    firm = [i for i in incidents if i.strength >= Strength.UNCAUGHT]
    if not firm:
        return True
    if firm[0] is outside:
        return incident.cause not in _OFTEN_CAUGHT and _is_just_before(incident, outside)
    if incidents.index(incident) > incidents.index(firm[0]):
        return True
    if incident.cause in _OFTEN_CAUGHT or incident.is_exception:
        # A worker's or a thread's error is printed like a caught one, and may still be all there is.
        clearer = [i for i in firm if i.rule.role == "cause" and i.rule.level != "outside"]
        if not clearer:
            return True
        is_plausible = incident.cause not in _OFTEN_CAUGHT or _only_passes_on(clearer[0])
        return is_plausible and _is_just_before(incident, clearer[0])
    return True


def _only_passes_on(incident: Incident) -> bool:
    """As "the actor failed" does, after the actor has printed why."""
    return incident.rule is EXCEPTION and bool(re.search(r"(?i)\bfail|\bdied|crashed", incident.message))


def _deepest(causes: Sequence[Incident], incidents: Sequence[Incident]) -> Incident:
    root = causes[0]
    for later in causes[1:]:
        if root.cause in _EXPLAINS.get(later.cause, ()) or _details(later, root):
            root = later
    if root.cause in (*_BLOCKED, Cause.NATIVE_CRASH, Cause.CUDA_ERROR):
        for warning in incidents:
            is_reason = warning.strength is Strength.WARNING and warning.rule.role == "cause"
            if (
                is_reason
                and root.cause in _EXPLAINS.get(warning.cause, ())
                and _is_just_before(warning, root)
            ):
                return warning
    return root


def _details(later: Incident, root: Incident) -> bool:
    """An unrecognised exception often has its reason on a following line, or in another rank's copy."""
    if root.rule is not EXCEPTION or later.rule is EXCEPTION or later.rule.level == "outside":
        return False
    if later.source == root.source and later.speaker[:3] == root.speaker[:3] and later.line - root.line <= 8:
        return later.cause is not Cause.NATIVE_CRASH
    if later.cause in _VAGUE:
        return root.strength < Strength.UNCAUGHT <= later.strength and not _is_just_before(root, later)
    if later.cause in _OFTEN_CAUGHT:
        return later.strength >= root.strength
    return later.strength >= root.strength or later.is_exception or not root.own_frame


def _without_clear_cause(
    incidents: Sequence[Incident], crashes: Sequence[Incident], rank_of: RankOf
) -> Incident | None:
    errors = [i for i in incidents if i.strength > Strength.WARNING and i.rule.role == "consequence"]
    # Had the job been cancelled first, the caller would have said so: this is a launcher cleaning up.
    errors = [i for i in errors if i.cause is not Cause.CANCELLED] or errors
    complaints = [i for i in errors if i.exit_code is None and i.cause is not Cause.UNKNOWN]
    warnings = [i for i in incidents if i.strength is Strength.WARNING and i.rule.role == "cause"]
    if crashes:
        crash = crashes[0]
        reasons = [i for i in warnings if crash.cause in _EXPLAINS.get(i.cause, ()) or i.cause is crash.cause]
        return next((i for i in reasons if _is_just_before(i, crash)), crash)
    if errors:
        recent = [i for i in warnings if not _is_long_before(i, errors[0])]
        if complaints:
            wanted = complaints[0].cause
            recent = [i for i in recent if i.cause is wanted or wanted in _EXPLAINS.get(i.cause, ())]
        if recent:
            return _deepest(recent, ())
    complainers = {rank_of(speaker) for i in complaints for speaker in i.speakers}
    for death in errors:
        if death.exit_code is None or death.cause is Cause.CANCELLED:
            continue
        # A rank that went without a word is what the others complain of.
        rank = rank_of(death.speaker)
        if not complaints or (None not in complainers and rank is not None and rank not in complainers):
            return death
    return next(iter(complaints or errors), None)
