import time

import pytest

from guarded_run.schedulers.calls import UnansweredError, call
from guarded_run.schedulers.protocol import SchedulerError


@pytest.fixture(autouse=True)
def no_back_off(monkeypatch):
    monkeypatch.setattr(time, "sleep", lambda seconds: None)


def test_a_busy_controller_is_asked_again(tmp_path):
    script = "[ -e asked ] && echo fine || { touch asked; echo Socket timed out on send/recv >&2; exit 1; }"
    assert call(["sh", "-c", script], cwd=tmp_path) == "fine\n"


def test_a_refusal_is_not_repeated(tmp_path):
    with pytest.raises(SchedulerError, match="sh: Access denied"):
        call(["sh", "-c", "echo >>asked; echo Access denied >&2; exit 1"], cwd=tmp_path)
    assert (tmp_path / "asked").read_text() == "\n"


def test_a_hung_command_times_out():
    with pytest.raises(UnansweredError, match="did not answer"):
        call(["sleep", "60"], timeout=0.1, tries=2)


def test_a_missing_command_is_named():
    with pytest.raises(SchedulerError, match="cannot run no-such-scontrol"):
        call(["no-such-scontrol"])


def test_the_jobs_term_does_not_end_a_call():
    assert call(["bash", "-c", "kill -TERM $$; echo alive"], tries=1) == "alive\n"


def test_other_exit_codes_can_be_answers():
    assert call(["sh", "-c", "echo gone; exit 35"], ok=(0, 35)) == "gone\n"
