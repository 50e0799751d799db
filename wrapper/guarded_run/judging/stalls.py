"""Decides whether a job that makes no progress is dead. Times are on the attempt's clock."""

from msgspec import Struct
from msgspec.structs import replace

from guarded_run.durations import format_duration
from guarded_run.judging.findings import Signs
from guarded_run.judging.pacing import FIRST_LOOK, SHORTEST_INTERVAL, Pacer
from guarded_run.judging.samples import Sample
from guarded_run.judging.situations import Kind, Situation, assess, is_held, is_whole
from guarded_run.judging.stacks import group_stacks
from guarded_run.judging.verdicts import Learned, State, Verdict
from guarded_run.judging.work import Activity, WorkMeter

NEVER = float("inf")

_BROKEN, _BROKEN_PARTLY_UNSEEN = 2.0, 30.0
_DEADLOCKED, _DEADLOCKED_UNSURE = 15.0, 90.0
_LOCKED, _WAITING = 120.0, 600.0
_UNSEEN = 3600.0
_UNUSUAL_WORK = 600.0
_EARLY = 120.0  # a job that stops working this soon has not got past start-up
_TIME_TO_LOOK = 0.75  # before --stall-timeout strikes, so that there are stacks to show
_TIME_TO_EXIT = 3.0
_ANY = "any"
_STATES: dict[Kind, State] = {
    Kind.BROKEN: "broken",
    Kind.DEADLOCKED: "deadlocked",
    Kind.LOCKED: "idle",
    Kind.WAITING: "idle",
    Kind.UNSEEN: "unseen",
}
_NO_SAMPLE = Situation(Kind.UNSEEN, "no rank can be seen")
_PROGRESSING = Verdict()


class Limits(Struct, frozen=True, kw_only=True):
    idle_limit: float | None = None
    stall_timeout: float | None = None
    would_restart: bool = True
    world_size: int | None = None
    remote: bool = False  # some ranks may be where we cannot look


class _Quiet:
    """A stretch of a pause in which no work was seen."""

    def __init__(self, since: float) -> None:
        self.since = since
        self.seen: dict[Kind, tuple[float, Situation]] = {}  # the last time for each kind

    def start_of(self, kind: Kind) -> float:
        """Time in a state that deserves more patience does not count towards a shorter limit."""
        kinds = list(Kind)
        return max(
            [
                self.since,
                *(self.seen[each][0] for each in kinds[kinds.index(kind) + 1 :] if each in self.seen),
            ]
        )


class StallJudge:
    def __init__(self, limits: Limits, learned: Learned) -> None:
        self.limits = limits
        self._learned = learned
        self._pacer = Pacer()
        self._signs = Signs()
        self._first_advance: float | None = None
        self._alive_at = -NEVER  # the last look at which every rank was still at it
        self._earlier_kills = dict(learned.kills)
        self._begin_pause(0.0)

    def _begin_pause(self, at: float) -> None:
        self._paused_at = at
        self._meter = WorkMeter()
        self._quiet = _Quiet(at)
        self._sample: Sample | None = None
        self._looked_at = at
        self._looks = 0
        self._next_look = at + self._pacer.patience
        self._situation = _NO_SAMPLE
        self._work = ""
        self._held = False
        self._warned: set[State] = set()

    @property
    def in_startup(self) -> bool:
        """The ranks were seen never to have got past start-up."""
        if (
            self._signs.steps_begun
            or self._sample is None
            or self._situation.kind is Kind.UNSEEN
            or self._work
        ):
            return False
        return self._quiet.since <= _EARLY or any(rank.in_startup for _, rank in self._sample.ranks())

    @property
    def next_look(self) -> float:
        """Unless progress or an error comes first."""
        return self._next_look

    def wants_sample(self, now: float, signs: Signs) -> bool:
        self._read(now, signs)
        last_chance = self._paused_at + (self.limits.stall_timeout or NEVER) - _TIME_TO_LOOK
        due = min(self._next_look, last_chance) if self._looked_at < last_chance else self._next_look
        return now >= due and not signs.at_prompt

    def judge(self, now: float, signs: Signs, sample: Sample | None) -> Verdict:
        self._read(now, signs)
        fresh = sample is not None and now - (signs.advanced_at or 0) >= FIRST_LOOK / 2
        if sample is not None and fresh:
            self._look(now, sample)
        if signs.at_prompt or self._held:
            self._paused_at = self._quiet.since = now
            return Verdict(state="working", reason="the job is suspended, or waits at a prompt")
        pause = now - self._paused_at
        if self.limits.stall_timeout is not None and pause >= self.limits.stall_timeout:
            reason = f"no progress for {format_duration(pause)}, the --stall-timeout"
            return self._kill(reason if self._work else f"{reason}; {self._situation.reason}", count=False)
        if pause < self._pacer.patience and not self._looks:
            return _PROGRESSING
        if self._work and now - self._looked_at < _UNSEEN:
            unusual = signs.has_counter and pause > max(_UNUSUAL_WORK, 3 * self._longest(_ANY))
            reason = f"no progress for {format_duration(pause)}, but {self._work}"
            return self._say(Verdict(state="working", reason=reason), unusual)
        return self._judge_quiet(now, fresh)

    def _read(self, now: float, signs: Signs) -> None:
        before, self._signs = self._signs, signs
        if signs.advanced_at is not None and signs.advanced_at != before.advanced_at:
            self._outlived(signs.advanced_at, before)
            pause = max(signs.advanced_at - self._paused_at, 0)
            self._learn(_ANY, pause)
            self._pacer.progressed(now, pause if before.steps_begun else None)
            if not before.steps_begun:
                self._first_advance = signs.advanced_at
            self._begin_pause(signs.advanced_at)
        if len(signs.alarms) > len(before.alarms):
            self._next_look = min(self._next_look, max(now, self._looked_at + SHORTEST_INTERVAL))

    def _look(self, now: float, sample: Sample) -> None:
        self._pacer.cost = max([0.005, *(node.cpu_seconds for node in sample.nodes)])
        activity = self._meter.measure(now, sample)
        self._held, self._work = is_held(sample), activity.work
        if is_whole(sample):
            self._alive_at = now
        pause = now - (self._signs.advanced_at or 0)
        interval = self._pacer.interval(pause)
        if self._work or self._held:
            interval = self._pacer.interval_while_working(pause)
            self._outlived(self._looked_at, self._signs)
            self._quiet = _Quiet(now)
            self._warned &= {"working"}
        else:
            self._assess(now, sample, activity)
            if self._signs.steps_begun or self._signs.alarms:
                interval = self._pacer.interval(now - self._quiet.since)
        if not self._looks and self._signs.steps_begun and not self._work:
            interval = SHORTEST_INTERVAL
        self._sample, self._looked_at, self._looks = sample, now, self._looks + 1
        self._next_look = now + interval

    def _assess(self, now: float, sample: Sample, activity: Activity) -> None:
        # An error that every rank has outlived was caught, however it was printed.
        alarms = tuple(alarm for alarm in self._signs.alarms if alarm.at > self._alive_at - _TIME_TO_EXIT)
        signs, limits = replace(self._signs, alarms=alarms), self.limits
        self._situation = assess(sample, signs, activity.opaque, limits.world_size, remote=limits.remote)
        if self._looks:
            self._quiet.seen[self._situation.kind] = now, self._situation
        else:  # one sample has no rates, and says little about the time before it
            self._quiet.since = max(self._quiet.since, now - 1.5 * FIRST_LOOK)

    def _judge_quiet(self, now: float, fresh: bool) -> Verdict:
        situation = _NO_SAMPLE if self._work else self._situation
        deadline = self._deadline(situation)
        quiet = now - self._quiet.start_of(situation.kind)
        reason = f"no progress for {format_duration(now - self._paused_at)}: {situation.reason}"
        # Only a look can confirm a verdict that rests on evidence.
        confirmed = (fresh and self._looks >= 3) or now >= self._quiet.since + self._unseen_limit()
        if now >= deadline and confirmed:
            return self._kill(reason)
        if deadline > self._looked_at:
            self._next_look = min(self._next_look, deadline)
        verdict = Verdict(
            state=_STATES[situation.kind],
            reason=reason,
            seconds_left=None if deadline == NEVER else max(deadline - now, 0),
            cause=situation.cause,
            rank=situation.rank,
            host=situation.host,
        )
        usual = max(self._usual(situation.kind), 2 * self._longest(self._key(situation.kind)))
        judged = deadline < NEVER or (situation.kind is not Kind.UNSEEN and self._has_ranks_or_counter())
        evidence = self._looks >= 2 or situation.kind is Kind.UNSEEN
        return self._say(verdict, judged and evidence and quiet >= min(usual, self._limit(situation) * 0.7))

    def _deadline(self, present: Situation) -> float:
        """A job that flickers between two kinds of wait is ended by the more patient one's limit."""
        kinds = list(Kind)
        patient = [
            each
            for _, each in self._quiet.seen.values()
            if kinds.index(each.kind) > kinds.index(present.kind)
        ]
        return min(self._quiet.start_of(each.kind) + self._limit(each) for each in (present, *patient))

    def _limit(self, situation: Situation) -> float:
        signs, kind, chosen = self._signs, situation.kind, self.limits.idle_limit
        if kind is Kind.BROKEN:
            return _BROKEN_PARTLY_UNSEEN if situation.partly_unseen else _BROKEN
        if not self._has_ranks_or_counter():
            return NEVER
        if kind is Kind.UNSEEN:
            return self._unseen_limit()
        if kind is Kind.DEADLOCKED:
            base = _DEADLOCKED if signs.steps_begun and not situation.on_gpus else _DEADLOCKED_UNSURE
            # A deadlock is the stronger evidence, so it is given no longer than an idle wait.
            if chosen is not None and signs.several_steps and not (situation.on_gpus or signs.finished):
                base = min(base, chosen)
        elif chosen is not None and signs.steps_begun and not signs.finished:
            base = chosen
            if not signs.several_steps:  # how long a step takes is not known yet
                base = max(chosen, min(max(10 * chosen, 3 * (self._first_advance or 0)), _WAITING))
        elif not self.limits.would_restart:
            return self._unseen_limit()
        else:
            base = _LOCKED if kind is Kind.LOCKED and signs.steps_begun and not signs.finished else _WAITING
        return self._grown(base, kind)

    def _unseen_limit(self) -> float:
        if not self._signs.has_counter:
            return NEVER
        return self._grown(max(_UNSEEN, 5 * self._longest(_ANY)), Kind.UNSEEN)

    def _grown(self, base: float, kind: Kind) -> float:
        kills = min(self._earlier_kills.get(_STATES[kind], 0), 30)
        return max(base, 3 * self._longest(self._key(kind))) * (1 << kills)

    def _usual(self, kind: Kind) -> float:
        """A pause of this length is not worth a warning."""
        if kind is Kind.UNSEEN:
            return max(300.0, 2 * self._longest(_ANY)) if self._signs.steps_begun else 1800.0
        return 10.0 if self._signs.steps_begun else 30.0

    def _has_ranks_or_counter(self) -> bool:
        ranks = self._sample.ranks() if self._sample else ()
        return self._signs.has_counter or any(rank.launched for _, rank in ranks)

    def _key(self, kind: Kind, signs: Signs | None = None) -> str:
        return kind.value if (signs or self._signs).steps_begun else f"{kind} in start-up"

    def _longest(self, key: str) -> float:
        return self._learned.longest_pause.get(key, 0.0)

    def _learn(self, key: str, pause: float) -> None:
        if pause > self._longest(key):
            self._learned.longest_pause[key] = round(pause, 2)

    def _outlived(self, until: float, signs: Signs) -> None:
        """The job came back to life by itself after this quiet stretch."""
        for kind in self._quiet.seen:
            self._learn(self._key(kind, signs), until - self._quiet.start_of(kind))

    def _say(self, verdict: Verdict, worth_saying: bool) -> Verdict:
        if not worth_saying or verdict.state in self._warned:
            return verdict
        self._warned.add(verdict.state)
        return replace(verdict, action="warn")

    def _kill(self, reason: str, *, count: bool = True) -> Verdict:
        situation = _NO_SAMPLE if self._work else self._situation
        state = _STATES[situation.kind]
        if count and situation.kind is not Kind.BROKEN:
            self._learned.kills[state] = self._earlier_kills.get(state, 0) + 1
        return Verdict(
            state="working" if self._work and not count else state,
            action="kill",
            reason=reason,
            cause=situation.cause,
            rank=situation.rank,
            host=situation.host,
            stacks=group_stacks(self._sample) if self._sample else (),
        )
