import pytest

from guarded_run.judging.findings import Progress
from guarded_run.planning.walltime import StopTimer, default_margin


def first_stop(total, *, save_every=None, can_continue=True, on_signal=False):
    """A job of one step a second, with a limit of 1000 s and a margin of 100 s."""
    timer, progress = StopTimer(saves_on_signal=on_signal), Progress(is_global=True, total=total, rate=1.0)
    for now in range(1, min(total, 1000)):
        progress.step, progress.last_step_at = now, now
        if save_every and now % save_every == 0:
            progress.checkpoint_at = now
        if timer.decide(now, 1000 - now, 100, progress, can_continue=can_continue) == "stop":
            return now
    return None


@pytest.mark.parametrize(("limit", "margin"), [(20, 10), (60, 30), (3600, 360), (86400, 600)])
def test_the_default_margin(limit, margin):
    assert default_margin(limit) == margin


def test_it_stops_at_the_margin():
    assert first_stop(5000) == 900


def test_it_stops_just_after_the_last_checkpoint_that_fits():
    assert first_stop(5000, save_every=200) == 801
    assert first_stop(5000, save_every=200, on_signal=True) == 900


def test_a_job_that_will_finish_or_could_not_continue_is_left_alone():
    assert first_stop(950, save_every=200) is None
    assert first_stop(5000, can_continue=False) is None
