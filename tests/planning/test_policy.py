import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.causes import Cause
from guarded_run.planning.policy import Situation, plan_next
from guarded_run.summary import Attempt

NO_SCHEDULER = "there is no scheduler"


def failed(cause, step=10, stepping=5.0, **fields):
    steps = {"first_step": 1, "first_step_at": 1.0, "last_step_at": 1.0 + stepping} if step else {}
    return Attempt(
        number=1,
        command=[],
        cause=Cause(cause),
        last_step=step,
        ended_at=2 + stepping,
        exit_code=1,
        **steps | fields,
    )


def play(*attempts, **situation):
    """The plans for a series of failures."""
    plans = []
    for count, attempt in enumerate(attempts, 1):
        plans.append(
            plan_next(attempts[:count], Situation(**{"max_restarts": 3, "max_requeues": 2} | situation))
        )
        attempt.action = plans[-1].action
    return plans


def actions(*attempts, **situation):
    return [plan.action for plan in play(*attempts, **situation)]


@pytest.mark.parametrize(
    ("action", "causes"),
    [
        ("restart", "stall collective-timeout network rendezvous storage-io remote-service"),
        ("restart", "cuda-error native-crash user-error unknown"),
        ("requeue", "gpu-hardware node-failure host-oom shm-exhausted walltime preempted"),
        ("stop", "environment disk-full checkpoint-corrupt did-not-resume numerics cancelled none"),
        ("stop", "port-in-use gpu-mapping gpu-oom open-files"),
    ],
)
def test_the_first_response(action, causes):
    assert {cause: actions(failed(cause))[0] for cause in causes.split()} == dict.fromkeys(
        causes.split(), action
    )


def test_a_correction_allows_a_restart():
    assert actions(failed("gpu-oom", None), corrected=True) == ["restart"]


def test_an_error_is_retried_only_after_progress_and_while_it_gets_further():
    assert actions(failed("user-error", None)) == ["stop"]
    assert actions(failed("user-error", 10), failed("user-error", 11)) == ["restart", "stop"]
    assert actions(failed("user-error", 10), failed("unknown", 10)) == ["restart", "stop"]
    assert actions(failed("user-error", 10), failed("user-error", 50)) == ["restart", "restart"]


def test_restarts_come_before_requeues_and_both_run_out():
    assert actions(*(failed("stall") for _ in range(6))) == [*["restart"] * 3, *["requeue"] * 2, "stop"]


def test_sustained_progress_refills_the_budget():
    attempts = [failed("stall", 1000 * n, stepping=3600) for n in range(1, 9)]
    assert set(actions(*attempts, known_to_resume=True)) == {"restart"}


def test_long_attempts_that_get_no_further_do_not_refill_it():
    attempts = [failed("stall", 1000, stepping=3600) for _ in range(4)]
    assert actions(*attempts, known_to_resume=True, requeue_obstacle=NO_SCHEDULER)[-1] == "stop"


def test_back_off_grows():
    assert [plan.delay for plan in play(*(failed("network") for _ in range(3)))] == [2, 10, 50]


def test_the_same_node_twice_is_a_suspect():
    assert play(failed("cuda-error", host="n2"), failed("cuda-error", host="n2"))[-1].without_node
    assert actions(failed("cuda-error", host="n1"), failed("cuda-error", host="n2")) == ["restart", "stop"]


def test_a_bare_kill_is_restarted_before_more_memory_is_asked_for():
    plans = play(failed("host-oom"), failed("host-oom"), probable=True)
    assert [(plan.action, plan.more_memory) for plan in plans] == [("restart", False), ("requeue", True)]


def test_a_long_run_is_repeated_only_if_it_resumes():
    (plan,) = play(failed("stall", stepping=601))
    assert plan.action == "stop"
    assert "--resumable" in plan.reason
    assert actions(failed("stall", stepping=601), known_to_resume=True) == ["restart"]
    assert actions(failed("stall", stepping=601, resumed=True)) == ["restart"]


def test_one_long_saved_epoch_is_much_to_lose():
    epoch = failed("stall", 1, first_step_at=3600.0, last_step_at=3600.0, checkpointed=True)
    assert actions(epoch) == ["stop"]


def test_without_a_counter_run_time_is_at_stake_unless_it_never_started():
    assert actions(failed("stall", None, stepping=700)) == ["stop"]
    assert actions(failed("stall", None, stepping=700, in_startup=True)) == ["restart"]


def test_walltime_requeues_are_free_only_while_they_advance():
    assert set(actions(*(failed("walltime", 100 * n, checkpointed=True) for n in range(1, 20)))) == {
        "requeue"
    }
    assert actions(*(failed("walltime", None) for _ in range(3))) == ["requeue", "requeue", "stop"]


def test_a_hang_after_training_finished_is_not_trained_again():
    assert actions(failed("stall"), finished=True) == ["stop"]


def test_leftover_ranks_turn_a_restart_into_a_requeue():
    assert actions(failed("user-error"), restart_obstacle="ranks may be left") == ["requeue"]


@given(st.lists(st.sampled_from(Cause), min_size=8, max_size=8), st.booleans())
def test_every_retry_has_a_budget(causes, corrected):
    taken = actions(*(failed(cause, None) for cause in causes), corrected=corrected)
    assert taken.count("restart") <= 3
    assert taken.count("requeue") <= 2
