"""Which rank and which host a root cause belongs to."""

from collections.abc import Sequence

from guarded_run.causes import Cause
from guarded_run.judging.case import Case
from guarded_run.judging.incidents import Incident

# Whoever reports one of these was only waiting for the culprit.
WAITS = {Cause.COLLECTIVE_TIMEOUT, Cause.RENDEZVOUS, Cause.STALL}
_FROM_OUTSIDE = {Cause.WALLTIME, Cause.PREEMPTED, Cause.CANCELLED}
_FEW_RANKS = 4


def culprit_of(case: Case, root: Incident, incidents: Sequence[Incident]) -> tuple[int | None, str | None]:
    is_victim = root.rule.role == "consequence" and root.exit_code is None and root.cause is Cause.NETWORK
    if root.cause in WAITS or root.cause in _FROM_OUTSIDE or is_victim:
        return None, None
    if root.cause is Cause.NODE_FAILURE:
        return None, next((i.named_host for i in incidents if i.cause is root.cause and i.named_host), None)
    rank = _rank(case, root, incidents)
    if rank is not None:
        return rank, _host_of(rank, case, [root, *incidents])
    hosts = {speaker.host for speaker in root.speakers}
    return None, hosts.pop() if len(hosts) == 1 else None


def _rank(case: Case, root: Incident, incidents: Sequence[Incident]) -> int | None:
    if root.exit_code is not None and (own := case.rank_of(root.speaker)) is not None:
        return own
    deaths = [i for i in incidents if i.exit_code is not None and i.cause is not Cause.CANCELLED]
    deaths.sort(key=lambda death: death.exit_code != root.exit_code)
    first_to_die = next((rank for i in deaths if (rank := case.rank_of(i.speaker)) is not None), None)
    alike = [root, *(i for i in incidents if i.cause is root.cause and i.rule.role == "cause")]
    ranked = next((incident for incident in alike if case.ranks_of(incident)), None)
    if ranked is None or _is_quoted_in_report(root, deaths):
        return first_to_die
    ranks = case.ranks_of(ranked)
    if first_to_die in ranks:
        return first_to_die
    if len(ranks) > _FEW_RANKS:
        return None  # an error that many ranks share has no culprit
    return next(rank for speaker in ranked.speakers if (rank := case.rank_of(speaker)) is not None)


def _is_quoted_in_report(root: Incident, deaths: Sequence[Incident]) -> bool:
    """Then torchrun knows whose error came first, even if that rank's own output is not shown."""
    reports = [i for i in deaths if i.rule.name == "torchrun-report" and i.source == root.source]
    return len(reports) == 1 and reports[0].count == 1 and root.line < reports[0].line < root.last_line


def _host_of(rank: int, case: Case, incidents: Sequence[Incident]) -> str | None:
    speakers = [*(speaker for i in incidents for speaker in i.speakers), *case.identities.values()]
    own = [speaker for speaker in speakers if case.rank_of(speaker) == rank]
    if host := next((speaker.host for speaker in own if speaker.host), None):
        return host
    # srun names the host of each task, and a task may be a node's launcher.
    task = next((speaker.task for speaker in own if speaker.task is not None), None)
    if task is None and case.layout.starts_local_ranks and case.layout.ranks_per_node:
        task = rank // case.layout.ranks_per_node
    if task is not None:
        return next((speaker.host for speaker in speakers if speaker.task == task and speaker.host), None)
    first = incidents[0].speaker
    return first.host if case.rank_of(first) is None else None
