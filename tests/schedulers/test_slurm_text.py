from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guarded_run.schedulers.hostlists import expand
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.scontrol import mebibytes, number, parse_records


@pytest.mark.parametrize(
    ("hostlist", "names"),
    [
        ("(null)", ""),
        ("login", "login"),
        ("n[8-10],m1", "n8 n9 n10 m1"),
        ("gpu[0059,0099-0100]", "gpu0059 gpu0099 gpu0100"),
        ("r[1-2]n[1,3]-ib", "r1n1-ib r1n3-ib r2n1-ib r2n3-ib"),
    ],
)
def test_hostlists(hostlist, names):
    assert expand(hostlist) == names.split()


@pytest.mark.parametrize("hostlist", ["n[1-", "n[]", "n[1-2-3]", "a,,b", "n[0-99999999999]", "[0-999]" * 9])
def test_a_malformed_or_endless_hostlist_is_refused(hostlist):
    with pytest.raises(SchedulerError):
        expand(hostlist)


@settings(derandomize=True, deadline=None)
@given(st.text("n019[],-", max_size=12))
def test_no_brackets_are_left_in_a_name(hostlist):
    with suppress(SchedulerError):
        assert not set("[],") & set("".join(expand(hostlist)))


def test_paths_keep_their_spaces_and_records_stay_apart():
    text = "JobId=1 JobName=a b\n   Reason=None Restarts=2\n   StdOut=/my runs/lr=3 x.out\n\nJobId=2\n"
    first = {"JobId": "1", "JobName": "a b", "Restarts": "2", "StdOut": "/my runs/lr=3 x.out"}
    assert parse_records(text) == [first, {"JobId": "2"}]


@settings(derandomize=True, deadline=None)
@given(st.text())
def test_any_text_can_follow_a_record(text):
    (record, *_) = parse_records(f"JobId=7 Size={text}")
    assert number(record, "JobId") == 7
    assert (mebibytes(record, "Size") or 0) >= 0
