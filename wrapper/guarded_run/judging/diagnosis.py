"""Writes up an attempt's end: the cause, who caused it, the evidence and the advice."""

import re
from collections.abc import Sequence

from msgspec import structs

from guarded_run.causes import Cause
from guarded_run.judging.advice import advice_for
from guarded_run.judging.case import Case
from guarded_run.judging.culprit import WAITS, culprit_of
from guarded_run.judging.facts import facts_of_error, facts_of_last_lines
from guarded_run.judging.findings import Diagnosis, Evidence, Group
from guarded_run.judging.incidents import Incident, Strength
from guarded_run.judging.root_cause import is_teardown_noise, root_of, shows_failure
from guarded_run.judging.verdicts import Verdict
from guarded_run.reading.exits import ABORTED, KILLED, cause_of_exit, describe_exit
from guarded_run.reading.lines import text_of

_MOST_GROUPS = 5
_TIME_TO_DIE = 10.0  # seconds from an uncaught error to the launcher's report
_LINES_OF_A_MESSAGE = 8
_NAN_LOSSES = 2
_BUFFERED_ADVANCES = 12  # output that was written before an error can arrive after it


def diagnose(case: Case, exit_code: int | None, verdict: Verdict | None) -> Diagnosis:
    facts = dict(case.facts)
    if not case.steps_begun:
        facts |= {"before_first_step": "1", **facts_of_last_lines([e.text for e in case.last_lines])}
    found = _decide(case, exit_code, verdict, facts)
    facts |= found.facts
    if not case.steps_begun and _has_too_many_ranks(case, found):
        found = structs.replace(found, cause=Cause.GPU_MAPPING, advice=())
    own_advice = found.advice
    return structs.replace(
        found,
        last_step=case.progress.step,
        facts=facts,
        advice=(*own_advice, *advice_for(found.cause, facts, specific_only=bool(own_advice))),
        signature=found.signature or found.cause.value,
    )


def _has_too_many_ranks(case: Case, found: Diagnosis) -> bool:
    """Whether a start-up error comes of having more ranks on a node than GPUs."""
    if found.cause not in (Cause.USER_ERROR, Cause.NETWORK, Cause.CUDA_ERROR, Cause.COLLECTIVE_TIMEOUT):
        return False
    ranks, gpus = case.layout.ranks_per_node, case.layout.gpus_per_node
    is_crowded = bool(ranks and gpus and ranks > gpus)
    if not is_crowded and not any(
        i.cause is Cause.GPU_MAPPING and i.rule.role == "cause" for i in case.incidents
    ):
        return False
    text = " ".join([found.headline, *(line for group in found.groups[:1] for line in group.lines)])
    return bool(re.search(r"(?i)IndexError|device|gpu|cuda|nccl", text))


def _decide(case: Case, exit_code: int | None, verdict: Verdict | None, facts: dict[str, str]) -> Diagnosis:
    if verdict is not None:
        return _after_verdict(case, verdict)
    if exit_code == 0:
        return Diagnosis(cause=Cause.NONE, headline="the command succeeded")
    is_signal = exit_code is not None and cause_of_exit(exit_code) is not Cause.UNKNOWN
    incidents = list(case.incidents)
    root = root_of(incidents, case.rank_of)
    has_failed = exit_code is not None or any(i.exit_code is not None for i in incidents)
    # A rank's own exit says more than the command's: srun -K ends with 143 whatever its task died of.
    is_open = not is_signal or any(i.exit_code in (1, ABORTED) for i in incidents)
    if has_failed and is_open and (root is None or root.rule.role != "cause"):
        incidents = _overtaken(case, root) + incidents
        root = root_of(incidents, case.rank_of)
    is_noisy = any(i.strength > Strength.WARNING for i in incidents)
    is_over = case.progress.finished and all(map(is_teardown_noise, incidents))
    if is_over and (exit_code is None or (is_noisy and exit_code != KILLED)):
        noise = "; the errors while it shut down do not matter" if is_noisy else ""
        return Diagnosis(cause=Cause.NONE, headline=f"training finished{noise}")
    is_at_end = case.progress.is_global and case.progress.total and case.progress.step == case.progress.total
    if exit_code is None and is_at_end:
        incidents = incidents if any(map(_is_more_than_teardown, incidents)) else []
    if exit_code is None and not any(
        shows_failure(i, case.line_counts[i.source] - i.last_line) for i in incidents
    ):
        return _without_errors(case, facts)
    if root is None or (is_signal and _exit_says_more(root, exit_code or 0)):
        return _from_exit(case, exit_code)
    return _from_incident(case, root, incidents)


def _is_more_than_teardown(incident: Incident) -> bool:
    if incident.strength is Strength.PRINTED:
        return incident.rule.role == "cause"
    return incident.strength > Strength.PRINTED


def _overtaken(case: Case, root: Incident | None) -> list[Incident]:
    """An error that looked outlived only because other ranks, or buffers, still had steps to print."""
    if root and (root.cause is Cause.CANCELLED or root.exit_code not in (None, 1, ABORTED)):
        return []
    deaths = [i for i in case.incidents if i.exit_code is not None and i.cause is not Cause.CANCELLED]
    for incident in reversed(case.outlived):
        if incident.exit_code is not None or incident.strength < Strength.UNCAUGHT:
            continue
        rank = case.rank_of(incident.speaker)
        fell_silent = case.line_counts[incident.source] - incident.last_line <= _LINES_OF_A_MESSAGE
        if (
            (incident.strength is Strength.FATAL and incident.is_exception)
            or incident.advances <= _BUFFERED_ADVANCES
            or any(0 < death.at - incident.at < _TIME_TO_DIE for death in deaths)
            or (rank is not None and (fell_silent or any(case.rank_of(i.speaker) == rank for i in deaths)))
        ):
            return [incident]
    return []


def _exit_says_more(root: Incident, exit_code: int) -> bool:
    is_weak = root.strength < Strength.UNCAUGHT and (root.is_exception or root.rule.role != "cause")
    return is_weak and exit_code > 128


def _after_verdict(case: Case, verdict: Verdict) -> Diagnosis:
    firm = [i for i in case.incidents if i.strength >= Strength.UNCAUGHT]
    # Where ranks only wait, an error that was merely printed counts if it is of a kind that makes them wait.
    telling = [i for i in case.incidents if i.strength is Strength.PRINTED and not i.is_exception]
    incidents = case.incidents if firm or verdict.state == "broken" else telling
    root = root_of(incidents, case.rank_of) if verdict.cause is Cause.STALL or firm else None
    if (
        root
        and root.cause is not Cause.CANCELLED
        and (root.rule.role == "cause" or verdict.state == "broken")
    ):
        found = _from_incident(case, root, incidents)
        if verdict.rank is not None and found.rank in (None, verdict.rank):
            found = structs.replace(found, rank=verdict.rank, host=verdict.host or found.host)
        return found
    return Diagnosis(
        cause=verdict.cause,
        headline=verdict.reason,
        rank=verdict.rank,
        host=verdict.host,
        evidence=tuple(case.last_lines[-2:]),
    )


def _without_errors(case: Case, facts: dict[str, str]) -> Diagnosis:
    last = tuple(case.last_lines[-2:])
    if "stops_in" in facts and not case.progress.finished:
        headline = f"the log stops {facts['stops_in']}, before any step and with no error"
        return Diagnosis(cause=Cause.STALL, headline=headline, evidence=last)
    if case.progress.non_finite_losses >= _NAN_LOSSES:
        headline = f"the last {case.progress.non_finite_losses} losses are NaN or infinite"
        return Diagnosis(cause=Cause.NUMERICS, headline=headline, evidence=last)
    alarming = case.outlived or any(i.strength > Strength.WARNING for i in case.incidents)
    return Diagnosis(
        cause=Cause.NONE,
        headline="no failure: the job went on after the errors that it printed"
        if alarming
        else "no failure found",
    )


def _from_exit(case: Case, exit_code: int | None) -> Diagnosis:
    code = 1 if exit_code is None else exit_code
    return Diagnosis(
        cause=cause_of_exit(code),
        headline=_exit_headline("the command", code),
        evidence=tuple(case.last_lines[-3:]),
        signature=f"exit {code}",
        facts={"probable": "1"} if code == KILLED else {},
    )


def _exit_headline(who: str, code: int) -> str:
    remark = "; probably for lack of memory, but nothing confirms it" if code == KILLED else ""
    if cause_of_exit(code) is Cause.UNKNOWN:
        remark = ", with no message that is recognised"
    return f"{who} {describe_exit(code)}{remark}"


def _from_incident(case: Case, root: Incident, incidents: Sequence[Incident]) -> Diagnosis:
    rank, host = culprit_of(case, root, incidents)
    headline = _without_log_header(root.message)
    facts = facts_of_error(root)
    if root.exit_code is not None:
        headline = _exit_headline("a process" if rank is None else f"rank {rank}", root.exit_code)
        facts |= {"probable": "1"} if root.exit_code == KILLED else {}
    elif root.cause in WAITS and (reporters := case.ranks_of(root)):
        facts["reported_by"] = ", ".join(map(str, reporters[:4])) + (", ..." if len(reporters) > 4 else "")
        headline = f"reported by rank {facts['reported_by']}: {headline}"
    if any(i.cause is Cause.WALLTIME for i in incidents) and root.cause is not Cause.WALLTIME:
        facts["idled_to_walltime"] = "1"
    others = [i for i in incidents if i is not root and i.strength > Strength.WARNING]
    support = [i for i in others if i.cause is root.cause and i.rule is not root.rule][:1]
    support += [i for i in others if i.rule.level == "outside" or i.rule.launcher][:1]
    errors = [i for i in others if i.is_exception and i.cause is not Cause.UNKNOWN]
    return Diagnosis(
        cause=root.cause,
        headline=headline,
        rank=rank,
        host=host,
        evidence=tuple(_evidence(i) for i in dict.fromkeys([root, *support])),
        advice=(root.rule.advice,) if root.rule.advice else (),
        groups=tuple(_group(case, i) for i in [root, *errors][:_MOST_GROUPS] if i.exit_code is None),
        rule=root.rule.name,
        signature=root.signature,
        facts=facts,
    )


def _group(case: Case, incident: Incident) -> Group:
    ranks = case.ranks_of(incident)
    frames = dict.fromkeys(filter(None, (incident.own_frame, *incident.frames[-1:])))
    return Group(
        count=len(ranks) or (incident.count if incident.is_exception else len(incident.speakers)),
        ranks=tuple(ranks),
        headline=_without_log_header(incident.message),
        lines=tuple(map(text_of, frames)),
    )


def _evidence(incident: Incident) -> Evidence:
    return Evidence(
        incident.line, incident.text, incident.source if isinstance(incident.source, str) else None
    )


def _without_log_header(message: str) -> str:
    return re.sub(r"^(?:\[?[EWF]\d{0,4} [^\]]{0,120}\] |\[(?:PG [^\]]{0,80})?Rank \d+\] )+", "", message)
