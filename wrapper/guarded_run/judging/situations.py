"""What the ranks of a job that does no work are waiting for, and which of them is to blame."""

from collections.abc import Collection, Sequence
from enum import StrEnum
from typing import NamedTuple

from guarded_run.causes import Cause
from guarded_run.judging.findings import Signs
from guarded_run.judging.samples import RankSample, Sample
from guarded_run.judging.stacks import describe, equal_stacks
from guarded_run.judging.work import GPU_MEMORY_PERCENT, Key, name_of

_SPINNING_PERCENT = 90
_START_UP = 600.0
_WAITS_INSIDE_THE_JOB = ("lock", "native-lock", "pipe")
_MEETING_PLACES = ("barrier", "all_reduce", "allreduce", "rendezvous", "sync")


class Kind(StrEnum):
    """In order of patience."""

    BROKEN = "broken"
    DEADLOCKED = "deadlocked"
    LOCKED = "locked"  # idle, on a lock or pipe within the job
    WAITING = "waiting"  # idle, on something outside it
    UNSEEN = "unseen"


class Situation(NamedTuple):
    kind: Kind
    reason: str
    rank: int | None = None
    host: str | None = None
    cause: Cause = Cause.STALL
    partly_unseen: bool = False
    on_gpus: bool = False


class _Rank(NamedTuple):
    host: str
    sample: RankSample
    in_collective: bool
    unseen: str

    def __str__(self) -> str:
        return f"{name_of(self.sample)} on {self.host}"


def is_held(sample: Sample) -> bool:
    """A person or the scheduler has paused the job, so its time does not count."""
    waits = [rank.wait for _, rank in sample.ranks()]
    return (
        "debugger" in waits
        or "output" in waits
        or (
            set(waits) == {"stopped"}
            and all((rank.world_size or 0) <= len(waits) for _, rank in sample.ranks())
        )
        or any(node.launcher_stopped for node in sample.nodes)
    )


def is_whole(sample: Sample) -> bool:
    """No rank is seen to be exiting, or to have exited."""
    ranks = sample.ranks()
    return not _absent(sample, None, remote=False)[1] and all(rank.wait != "exiting" for _, rank in ranks)


def assess(
    sample: Sample, signs: Signs, opaque: Collection[Key], world_size: int | None, *, remote: bool
) -> Situation:
    ranks = _ranks(sample, opaque)
    out_of_reach, gone = _absent(sample, world_size or signs.world_size, remote)
    hidden = [rank for rank in ranks if rank.unseen]
    partly_unseen = bool(out_of_reach or hidden)
    if broken := _broken(ranks, gone, signs):
        return broken._replace(partly_unseen=partly_unseen)
    if partly_unseen or not ranks:
        if out_of_reach or not ranks:
            return Situation(Kind.UNSEEN, out_of_reach or "no rank can be seen")
        others_wait = all(rank.in_collective for rank in ranks if not rank.unseen)
        culprit = hidden[0] if len(hidden) == 1 and others_wait else None
        return _blame(Kind.UNSEEN, f"{hidden[0]} cannot be judged: {hidden[0].unseen}", culprit)
    on_gpus = any(rank.sample.uses_gpu for rank in ranks)
    leaving = [rank for rank in ranks if rank.sample.wait == "exiting"]
    idle = [rank for rank in ranks if not rank.in_collective and rank.sample.wait != "exiting"]
    if (gone or leaving) and not any(rank.in_collective for rank in ranks):
        return Situation(Kind.UNSEEN, "some ranks have finished, and the rest wait for no other")
    if idle:
        return _idle(idle, ranks)
    if gone:
        if not signs.steps_begun:
            return Situation(
                Kind.WAITING, f"{_those(gone)} not started, or exited", None if gone[1:] else gone[0]
            )
        kind = Kind.DEADLOCKED if on_gpus else Kind.BROKEN
        reason = f"{_those(gone)} exited, and the others wait in a collective"
        return Situation(kind, reason, gone[0] if len(gone) == 1 else None, on_gpus=on_gpus)
    return _deadlocked(ranks, leaving)._replace(on_gpus=on_gpus)


def _ranks(sample: Sample, opaque: Collection[Key]) -> list[_Rank]:
    gpus = {rank.pid: node.gpus for node in sample.nodes for rank in node.ranks if rank.uses_gpu}
    ranks = []
    for host, rank in sample.ranks():
        in_reach = gpus.get(rank.pid, ())
        own = [gpu for gpu in in_reach if rank.pid in gpu.pids] or in_reach
        spinning = any((gpu.busy_percent or 0) >= _SPINNING_PERCENT for gpu in own)
        still = all(gpu.memory_percent is not None and gpu.memory_percent < GPU_MEMORY_PERCENT for gpu in own)
        in_collective, unseen = rank.wait in ("collective", "backward"), rank.unseen
        if unseen or rank.wait == "stopped":
            unseen = "" if rank.wait == "stopped" else unseen
        elif rank.uses_gpu and not (own and still):
            unseen = "its GPU's memory traffic cannot be read"
        elif spinning and rank.uses_nccl:  # its host thread waits for a kernel that waits for the others
            in_collective = in_collective or (
                rank.wait in ("running", "native-lock") and rank.loop != "waiting"
            )
        elif spinning:
            unseen = "its GPU runs one long kernel"
        elif (host, rank.pid) in opaque:
            unseen = f"it is busy, perhaps in one long native call, at {rank.line or 'an unknown line'}"
        ranks.append(_Rank(host, rank, in_collective and not unseen, unseen))
    return ranks


def _absent(sample: Sample, world_size: int | None, remote: bool) -> tuple[str, list[int]]:
    """Why some ranks are out of reach, or else the ranks that have exited."""
    ranks = sample.ranks()
    if sample.missing:
        return f"{sample.missing[0]} did not answer", []
    world_size = max((rank.world_size or 0 for _, rank in ranks), default=0) or world_size
    if world_size is None:
        return ("some ranks may be on other nodes" if remote else ""), []
    if len(ranks) >= world_size:
        return "", []
    started_here = {host: rank.local_size for host, rank in ranks if rank.local_size}
    numbers = {rank.rank for _, rank in ranks}
    started = sum(started_here.values())
    # A node without ranks may only hide them from us, unless srun, which started ours, gave them its tag too.
    step_nodes = max((rank.step_nodes for _, rank in ranks), default=0)
    if started_here and step_nodes <= len({node.host for node in sample.nodes}):
        started = max(started, step_nodes * max(started_here.values()))
    if started < world_size or None in numbers or world_size > 1 << 20:
        return f"only {len(ranks)} of {world_size} ranks can be seen", []
    return "", [number for number in range(world_size) if number not in numbers]


def _those(numbers: Sequence[int]) -> str:
    return f"{len(numbers)} ranks have" if numbers[1:] else f"rank {numbers[0]} has"


def _blame(kind: Kind, reason: str, culprit: _Rank | None, cause: Cause = Cause.STALL) -> Situation:
    if culprit is None:
        return Situation(kind, reason, cause=cause)
    return Situation(kind, reason, culprit.sample.rank, culprit.host, cause)


def _broken(ranks: Sequence[_Rank], gone: Sequence[int], signs: Signs) -> Situation | None:
    if stopped := [rank for rank in ranks if rank.sample.wait == "stopped"]:
        more = f", as are {len(stopped) - 1} more" if stopped[1:] else ""
        return _blame(Kind.BROKEN, f"{stopped[0]} is stopped{more}", None if more else stopped[0])
    leaving = [rank for rank in ranks if rank.sample.wait == "exiting"]
    awaited = any(rank.in_collective for rank in ranks)
    for alarm in signs.alarms:
        erred = [rank for rank in leaving if alarm.rank in (None, rank.sample.rank)]
        raised = [rank for rank in erred if alarm.uncaught and not rank.sample.ended_cleanly]
        if erred := raised or (erred if awaited else []):
            who = str(erred[0]) if len(erred) == 1 else f"each of {len(erred)} ranks"
            reason = f"{who} hangs while exiting after an error"
            return _blame(Kind.BROKEN, reason, erred[0] if len(erred) == 1 else None, alarm.cause)
        # After training, an error without a rank may be one that the last rank has caught.
        early = alarm.rank is None and not signs.steps_begun and alarm.at < _START_UP
        if alarm.uncaught and (crashed := [number for number in gone if early or number == alarm.rank]):
            reason = f"{_those(crashed)} exited after an error, and the launcher lets the others wait"
            return Situation(Kind.BROKEN, reason, None if crashed[1:] else crashed[0], cause=alarm.cause)
    if failed := [rank for rank in leaving if rank.sample.failed]:
        return _blame(Kind.BROKEN, f"{failed[0]} has failed, and hangs while exiting", failed[0])
    return None


def _idle(idle: Sequence[_Rank], ranks: Sequence[_Rank]) -> Situation:
    inside = all(rank.sample.wait in _WAITS_INSIDE_THE_JOB or _spins(rank.sample) for rank in idle)
    suspects = [rank for rank in idle if not _is_in_a_barrier(rank.sample)] or idle
    suspects = [rank for rank in suspects if not _may_wait_for_a_peer(rank.sample)] or suspects
    culprit = suspects[0] if len(suspects) == 1 else _odd_one(suspects, ranks)
    if culprit:
        reason = f"{culprit} is {describe(culprit.sample)}"
    else:
        reason = f"{len(idle)} ranks are idle; {suspects[0]} is {describe(suspects[0].sample)}"
    return _blame(Kind.LOCKED if inside else Kind.WAITING, reason, culprit)


def _spins(rank: RankSample) -> bool:
    return rank.wait == "running" and rank.loop == "waiting"


def _is_in_a_barrier(rank: RankSample) -> bool:
    """Jobs build their own from sockets, files and locks."""
    return any(
        word in frame.partition(" ")[0].lower() for frame in rank.frames[:6] for word in _MEETING_PLACES
    )


def _may_wait_for_a_peer(rank: RankSample) -> bool:
    return rank.wait in ("socket", "native-lock") or (rank.wait == "sleep" and rank.loop == "waiting")


def _odd_one(suspects: Sequence[_Rank], ranks: Sequence[_Rank]) -> _Rank | None:
    """The only suspect whose stack no other rank shares. Of two that differ, neither is odd."""
    alone = [group[0] for group in equal_stacks(rank.sample for rank in ranks) if len(group) == 1]
    odd = [rank for rank in suspects if any(rank.sample is each for each in alone)]
    return odd[0] if len(odd) == 1 else None


def _deadlocked(ranks: Sequence[_Rank], leaving: Sequence[_Rank]) -> Situation:
    if leaving:
        reason = f"{leaving[0]} is exiting, and others wait for it in a collective"
        return _blame(Kind.DEADLOCKED, reason, None if leaving[1:] else leaving[0])
    reason = "all ranks wait in collectives"
    if len(behind := [rank for rank in ranks if rank.sample.lags] or _behind(ranks)) == 1:
        return _blame(Kind.DEADLOCKED, f"{reason}; {behind[0]} has launched fewer than the rest", behind[0])
    if odd := _odd_one(ranks, ranks):
        return _blame(Kind.DEADLOCKED, f"{reason}; {odd} alone is at {odd.sample.line}", odd)
    return Situation(Kind.DEADLOCKED, f"{reason}; which is at fault is not known")


def _behind(ranks: Sequence[_Rank]) -> list[_Rank]:
    most: dict[str, int] = {}
    for rank in ranks:
        for group, count in rank.sample.collectives.items():
            most[group] = max(most.get(group, 0), count)
    return [
        rank for rank in ranks if any(count < most[group] for group, count in rank.sample.collectives.items())
    ]
