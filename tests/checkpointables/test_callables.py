"""Called directly, without an executor."""

import pickle
import sys

import cloudpickle
import pytest
import submitit

from guarded_run import GuardedCommand, GuardedFunction, UsageError
from guarded_run.checkpointables import GuardedJobError


@pytest.fixture(autouse=True)
def apart(work, monkeypatch):
    monkeypatch.chdir(work.path)
    monkeypatch.setattr("os.environ", dict(work.env))


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: GuardedCommand("torchrun train.py"), "list of words"),
        (lambda: GuardedCommand([]), "list of words"),
        (lambda: GuardedCommand(["true"], max_restart=1), "did you mean max_restarts"),
        (lambda: GuardedCommand(["true"], idle_limit="soon"), "not a time"),
        (lambda: GuardedFunction(["true"]), "takes a function"),
    ],
)
def test_a_mistake_shows_before_the_job_is_submitted(make, said):
    with pytest.raises(UsageError, match=said):
        make()


def test_a_command_gets_the_submitted_words_and_more_variables(work):
    command = GuardedCommand(["sh", "-c", 'echo "$0 $SEED $TEST_FOLDER" > got'], env={"SEED": 3})
    summary = pickle.loads(cloudpickle.dumps(command))(0.5)
    assert summary.outcome == "succeeded"
    assert (work.path / "got").read_text() == f"0.5 3 {work.path}\n"


def test_a_function_returns_its_value_under_the_debug_executor(work):
    job = submitit.DebugExecutor(work.path).submit(GuardedFunction(lambda a, b: {"sum": a + b}), 1, b=2)
    assert job.result() == {"sum": 3}


def test_a_functions_error_is_named_without_its_token():
    def fail(token):
        raise KeyError(f"no access with {token}")

    with pytest.raises(GuardedJobError, match=r"user-error.*KeyError") as raised:
        GuardedFunction(fail)("hf_" + "a1B2" * 9)
    assert "a1B2" not in str(raised.value)
    assert pickle.loads(pickle.dumps(raised.value)).summary.outcome == "failed"


@pytest.mark.parametrize("code", [None, 0])
def test_a_function_that_exits_well_returns_nothing(code):
    assert GuardedFunction(sys.exit)(code) is None
