import pytest

from guarded_run.judging.findings import Progress
from guarded_run.planning.resuming import Resumption
from guarded_run.summary import Attempt


def earlier(**fields):
    defaults = {"first_step": 10, "last_step": 730, "total_steps": 1000, "global_steps": True}
    return [
        Attempt(number=1, command=[], **defaults | {"checkpointed": True, "checkpoint_step": 500} | fields)
    ]


def begins(step, **fields):
    return Progress(**{"first_step": step, "step": step, "total": 1000, "is_global": True} | fields)


@pytest.mark.parametrize(
    ("before", "progress", "started_over", "continued"),
    [
        (earlier(), begins(10), True, False),
        (earlier(), begins(12), True, False),
        (earlier(), begins(510), False, True),
        (earlier(), begins(260), False, False),  # from an older checkpoint
        (earlier(), begins(1, total=500), False, False),  # a bar over the remaining steps
        (earlier(), begins(1, is_global=False), False, False),
        (earlier(), begins(1, resumed_from=500), False, True),
        (earlier(), begins(1, says_resumed=True), False, False),
        (earlier(said_resumed=True), begins(1, says_resumed=True), True, False),  # a base model, both times
        (earlier(checkpointed=False, checkpoint_step=None), begins(10), False, False),
        (
            earlier(checkpoint_step=5, last_step=10),
            begins(10),
            False,
            False,
        ),  # it logs less often than it saves
        (earlier(first_step=201), begins(201, resumed_from=200), True, False),  # the same fixed path again
    ],
)
def test_the_first_steps_after_a_restart(before, progress, started_over, continued):
    resumption = Resumption(before, None)
    assert (resumption.started_over(progress), resumption.continued(progress)) == (started_over, continued)


def test_the_disk_overrules_the_log():
    assert not Resumption(earlier(), False).started_over(begins(10))
    assert Resumption(earlier(checkpointed=False, checkpoint_step=None), True).started_over(begins(10))
