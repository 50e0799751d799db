"""The stall judge on a virtual clock."""

import pytest
from msgspec.structs import replace

from guarded_run.causes import Cause
from guarded_run.judging.findings import Alarm, Signs
from guarded_run.judging.samples import Counters, GpuSample, NodeSample, RankSample, Sample
from guarded_run.judging.stalls import Limits, StallJudge
from guarded_run.judging.verdicts import Learned

TRAINING = Signs(has_counter=True, steps_begun=True, several_steps=True, advanced_at=0.0)
ERROR = Alarm(at=0.0, cause=Cause.USER_ERROR, text="ValueError", rank=1, uncaught=True)
ON_GPU = {"uses_gpu": True, "uses_nccl": True}


def rank(number, wait="collective", line=None, **fields):
    line = line or f"{wait} (train.py:1)"
    known = {"world_size": 2, "local_size": 2, "frames": (line,), "line": line, "digest": line}
    return RankSample(pid=100 + number, rank=number, wait=wait, **known | fields)


def job(*ranks, missing=(), **fields):
    return Sample((NodeSample(host="n1", ranks=ranks, cpu_seconds=0.02, **fields),), missing)


def gpus(memory=0, busy=100, nvlink=None):
    return tuple(
        GpuSample(
            index=index, busy_percent=busy, memory_percent=memory, nvlink_bytes=nvlink, pids=(100 + index,)
        )
        for index in range(2)
    )


class Watch:
    """`scene` is a sample, or a function from the time to one."""

    def __init__(self, learned=None, **limits):
        self.learned = learned or Learned()
        self.judge = StallJudge(Limits(**limits), self.learned)
        self.now, self.looks, self.warnings, self.verdict = 0.0, 0, [], None

    def pause(self, scene, seconds=20_000, signs=TRAINING):
        """Progress now, then none. Gives the seconds until the kill, or None."""
        began = self.now
        if signs.advanced_at is not None:
            signs = replace(signs, advanced_at=began)
        while self.now < began + seconds:
            sample = None
            if self.judge.wants_sample(self.now, signs):
                self.looks += 1
                sample = scene(self.now) if callable(scene) else scene
            self.verdict = self.judge.judge(self.now, signs, sample)
            if self.verdict.action == "warn":
                self.warnings.append(self.verdict)
            if self.verdict.action == "kill":
                return self.now - began
            self.now += 0.25 if self.now - began < 700 else 10
        return None


LOCKED = job(rank(0), rank(1, "lock"))
ASLEEP = job(rank(0), rank(1, "sleep"))
MISMATCHED = job(rank(0), rank(1, line="recv (train.py:2)"))


@pytest.mark.parametrize(
    ("scene", "seconds", "state", "culprit"),
    [
        (job(rank(0), rank(1, "stopped")), 2, "broken", 1),
        (job(rank(0, unseen="no permission"), rank(1, "stopped")), 30, "broken", 1),
        (job(rank(1, "stopped", local_size=1)), 30, "broken", 1),
        (job(rank(0), rank(1, "exiting", failed=True)), 2, "broken", 1),
        (job(rank(0)), 2, "broken", 1),
        (Sample((*job(rank(0, local_size=1, step_nodes=2)).nodes, NodeSample(host="n2"))), 2, "broken", 1),
        (Sample((*job(rank(0, local_size=1)).nodes, NodeSample(host="n2"))), 3600, "unseen", None),
        (job(rank(0, local_size=1, step_nodes=2)), 3600, "unseen", None),
        (MISMATCHED, 15, "deadlocked", None),
        (job(rank(0, "backward"), rank(1, "exiting")), 15, "deadlocked", 1),
        (job(rank(0), rank(1, line="barrier (train.py:9)"), rank(2)), 15, "deadlocked", 1),
        (LOCKED, 120, "idle", 1),
        (job(rank(0, "backward"), rank(1, "pipe")), 120, "idle", 1),
        (job(rank(0), rank(1, "running", loop="waiting")), 120, "idle", 1),
        (job(rank(0, "native-lock"), rank(1, "lock")), 120, "idle", 1),
        (job(rank(0, "lock"), rank(1, "pipe")), 120, "idle", None),
        (job(rank(0, "lock", "Barrier.wait (threading.py:1)"), rank(1, "native-lock")), 120, "idle", 1),
        (ASLEEP, 600, "idle", 1),
        (job(rank(0, "socket"), rank(1, "lock")), 600, "idle", 1),
        (job(rank(0), rank(1, "file")), 600, "idle", 1),
        (job(rank(0), rank(1, "running")), 3600, "unseen", 1),
        (job(rank(0), rank(1, unseen="no permission")), 3600, "unseen", 1),
        (job(rank(0, local_size=1)), 3600, "unseen", None),
        (job(rank(0), rank(1), missing=("n2",)), 3600, "unseen", None),
        (job(rank(0, "sleep")), 3600, "unseen", None),
        (job(rank(0, "sleep"), rank(1, "exiting")), 3600, "unseen", None),
        (job(), 3600, "unseen", None),
        (None, 3600, "unseen", None),
    ],
)
def test_each_kind_of_pause_has_its_limit_and_its_culprit(scene, seconds, state, culprit):
    watch = Watch()
    assert watch.pause(scene) == pytest.approx(seconds, abs=0.5 if seconds < 700 else 10)
    assert (watch.verdict.state, watch.verdict.rank) == (state, culprit)
    assert watch.warnings[-1].state == state and watch.warnings[-1].seconds_left > 0
    assert len(watch.warnings) == 1


def test_a_kill_shows_the_odd_stack_first():
    watch = Watch()
    watch.pause(job(rank(0), rank(1), rank(2, "lock"), rank(3)))
    assert [group.ranks for group in watch.verdict.stacks] == [(2,), (0, 1, 3)]
    assert watch.verdict.host == "n1"
    assert "rank 2 on n1 is waiting for a lock at lock (train.py:1)" in watch.verdict.reason


@pytest.mark.parametrize("other", ["collective", "sleep", "exiting"])
def test_a_rank_that_lingers_after_an_error_is_broken(other):
    watch = Watch()
    assert watch.pause(job(rank(0, other), rank(1, "exiting")), signs=replace(TRAINING, alarms=(ERROR,))) == 2
    assert (watch.verdict.rank, watch.verdict.cause) == (1, Cause.USER_ERROR)


def test_a_crash_that_the_launcher_overlooks_is_broken():
    watch = Watch()
    assert watch.pause(job(rank(0, "sleep")), signs=Signs(alarms=(replace(ERROR, at=0.0, rank=None),))) <= 3
    assert (watch.verdict.state, watch.verdict.rank) == ("broken", 1)


def test_a_message_alone_ends_nothing():
    alarmed = replace(TRAINING, alarms=(ERROR,))
    assert Watch().pause(ASLEEP, 500, alarmed) is None
    assert Watch().pause(None, 3000, alarmed) is None
    assert Watch().pause(job(rank(0, "sleep"), rank(1, "exiting", ended_cleanly=True)), 3000, alarmed) is None
    assert (
        Watch().pause(job(rank(0, "sleep")), 3000, replace(TRAINING, alarms=(replace(ERROR, rank=None),)))
        is None
    )
    finishing = job(rank(0, "sleep"), rank(1, "exiting"))
    assert Watch().pause(lambda now: ASLEEP if now < 20 else finishing, 3000, alarmed) is None


def growing(wait="sleep", **rates):
    return lambda now: job(
        rank(0), rank(1, wait, counters=Counters(**{name: rate * now for name, rate in rates.items()}))
    )


@pytest.mark.parametrize(
    "scene",
    [
        growing(io_bytes=1e6),
        growing(network_bytes=1e5),
        growing(downloaded=10),
        growing(file_bytes=10),
        growing(faults=5000),
        growing(major_faults=50),
        growing(helper_seconds=0.5),
        growing("child", helper_io_bytes=10),
        growing("file", main_wakes=5),
        growing("socket", main_wakes=2, network_bytes=50),
        lambda now: job(rank(0), rank(1, "running", digest=str(now))),
        lambda now: job(rank(0, "stopped"), rank(1, "running", digest=str(now))),
        lambda now: job(rank(0), rank(1, "sleep", loop="advancing", counters=Counters(main_wakes=4 * now))),
        lambda now: job(rank(0), rank(1), others=Counters(helper_seconds=now)),
        lambda now: job(rank(0), rank(1), rdma_bytes=1 + 1e8 * now),
        lambda now: job(rank(0, **ON_GPU), rank(1, **ON_GPU), gpus=gpus(nvlink=1e9 * now)),
        job(rank(0, **ON_GPU), rank(1, **ON_GPU), gpus=gpus(memory=30)),
    ],
)
def test_work_is_never_ended_but_gets_one_warning(scene):
    watch = Watch(idle_limit=2)
    assert watch.pause(scene) is None
    assert [verdict.state for verdict in watch.warnings] == ["working"]


@pytest.mark.parametrize(
    "scene",
    [
        growing("lock", io_bytes=6000, network_bytes=2000, faults=20, helper_seconds=0.01),
        growing("file", io_bytes=80_000, main_wakes=3, reaped_faults=900),
        lambda now: job(rank(0), rank(1, "lock", threads_digest=str(now))),
        lambda now: job(
            rank(0, counters=Counters(main_seconds=now, native_thread_seconds=now)), rank(1, "lock")
        ),
    ],
)
def test_telemetry_and_spinning_collectives_are_not_work(scene):
    assert Watch(idle_limit=2).pause(scene) == 2


def test_a_stack_that_repeats_itself_is_not_work():
    assert Watch().pause(lambda now: job(rank(0), rank(1, "lock", digest=str(now % 3)))) < 200


@pytest.mark.parametrize("counter", ["main_seconds", "native_thread_seconds", "python_thread_seconds"])
def test_a_busy_rank_that_shows_nothing_is_unseen(counter):
    assert Watch(idle_limit=2).pause(growing("lock", **{counter: 0.9})) >= 3600


@pytest.mark.parametrize(
    ("wait", "readings", "seconds"),
    [
        ("collective", gpus(), 90),
        ("running", gpus(), 90),  # a device sync behind a spinning NCCL kernel
        ("running", gpus(busy=0), 3600),
        ("collective", gpus(memory=None), 3600),
        ("collective", (), 3600),
        ("lock", gpus(), 120),
    ],
)
def test_gpu_evidence(wait, readings, seconds):
    scene = job(rank(0, wait, **ON_GPU), rank(1, wait, **ON_GPU), gpus=readings)
    assert Watch().pause(scene) == pytest.approx(seconds, abs=10)


def test_a_long_kernel_without_nccl_is_no_deadlock():
    assert Watch().pause(job(rank(0, "running", uses_gpu=True), rank(1, uses_gpu=True), gpus=gpus())) >= 3600


@pytest.mark.parametrize(
    ("ahead", "behind"),
    [({}, {"lags": True}), ({"collectives": {"0": 8}}, {"collectives": {"0": 7, "1": 3}})],
)
def test_collective_counts_name_the_rank_when_stacks_are_equal(ahead, behind):
    watch = Watch()
    watch.pause(job(rank(0, **behind), rank(1, **ahead)))
    assert watch.verdict.rank == 0


@pytest.mark.parametrize(
    "scene",
    [
        job(rank(0), rank(1, "debugger")),
        job(rank(0, "stopped"), rank(1, "stopped")),
        job(rank(0, "output"), rank(1)),
        job(rank(0), rank(1, "pipe"), launcher_stopped=True),
    ],
)
def test_held_time_does_not_count(scene):
    watch = Watch(idle_limit=2, stall_timeout=100)
    assert 1000 < watch.pause(lambda now: scene if now < 1000 else LOCKED) < 1100
    assert watch.looks < 100


def test_time_at_a_prompt_does_not_count():
    assert Watch(stall_timeout=10).pause(None, signs=replace(TRAINING, at_prompt=True)) is None


@pytest.mark.parametrize(
    ("scene", "seconds"),
    [
        (MISMATCHED, 90),
        (job(rank(0)), 600),
        (LOCKED, 600),
        (job(), None),
        (job(rank(0, "sleep", launched=False, world_size=1)), None),
    ],
)
def test_before_the_first_step(scene, seconds):
    watch = Watch(idle_limit=2)
    assert watch.pause(scene, signs=Signs()) == (seconds and pytest.approx(seconds, abs=5))
    assert watch.judge.in_startup or not seconds


def test_a_silent_job_that_worked_for_long_is_not_in_startup():
    watch = Watch()
    assert watch.pause(lambda now: growing(faults=1e4)(min(now, 2000)), signs=Signs()) > 2000
    assert not watch.judge.in_startup


def test_idle_waits_as_long_as_unseen_where_no_restart_would_follow():
    assert Watch(would_restart=False).pause(LOCKED) >= 3600
    assert Watch(would_restart=False, idle_limit=2).pause(LOCKED) == 2
    assert Watch(would_restart=False).pause(MISMATCHED) == 15


def test_the_idle_limit_waits_until_a_step_has_been_timed_and_ends_with_training():
    assert Watch(idle_limit=2).pause(ASLEEP, signs=replace(TRAINING, several_steps=False)) == 20
    assert Watch(idle_limit=2).pause(ASLEEP, signs=replace(TRAINING, finished=True)) == 600


def test_limits_grow_with_pauses_of_their_kind_and_double_in_the_next_attempt():
    watch = Watch()
    assert watch.pause(LOCKED, 100) is None
    assert watch.pause(growing(faults=1e4), 500) is None
    assert watch.pause(LOCKED) == 300
    assert Watch(watch.learned).pause(LOCKED) == 600
    assert Watch(watch.learned).pause(MISMATCHED) == 15


def test_the_unseen_limit_grows_with_any_pause():
    watch = Watch()
    watch.pause(None, 1000)
    assert watch.pause(None) == pytest.approx(5000, abs=60)


def test_a_job_that_flickers_between_waits_gets_the_longer_limit():
    flicker = iter([LOCKED, replace(ASLEEP)] * 1000)
    assert Watch().pause(lambda now: next(flicker)) == pytest.approx(600, abs=2)


def test_a_long_native_call_is_not_charged_to_the_wait_after_it():
    busy = job(rank(0), rank(1, "running", "same"))
    assert Watch().pause(lambda now: busy if now < 500 else job(rank(0), rank(1, "lock", "same"))) > 590


def test_no_kill_rests_on_an_old_sample():
    assert Watch().pause(lambda now: LOCKED if now < 60 else None) >= 3600


def test_the_stall_timeout_ends_even_a_working_job_and_shows_its_stacks():
    watch = Watch(stall_timeout=3)
    assert watch.pause(growing(faults=1e4), signs=Signs()) == 3
    assert watch.verdict.stacks and not watch.learned.kills


@pytest.mark.parametrize("step", [0.25, 1, 5, 60, 600])
def test_looks_at_a_healthy_job_cost_under_a_five_hundredth_of_a_core(step):
    watch = Watch()
    while watch.now < 6000:
        assert watch.pause(growing(faults=1e4), step) is None
    assert watch.looks * 0.02 / watch.now < 0.002
    assert not watch.warnings


def test_rare_evaluations_do_not_delay_the_look_at_a_later_hang():
    watch = Watch()
    for _ in range(3):
        watch.pause(growing(faults=1e4), 60)
        for _ in range(200):
            watch.pause(None, 0.25)
    assert watch.pause(job(rank(0), rank(1, "stopped"))) == 2


def test_a_short_idle_limit_shortens_a_deadlock_but_not_on_gpus():
    assert Watch(idle_limit=2).pause(MISMATCHED) == pytest.approx(2, abs=0.5)
    assert Watch(idle_limit=300).pause(MISMATCHED) == pytest.approx(15, abs=0.5)
    assert Watch(idle_limit=2).pause(job(rank(0, **ON_GPU), rank(1, **ON_GPU), gpus=gpus())) >= 90
