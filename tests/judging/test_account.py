import gc
import sys

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from guarded_run.judging.account import Account
from guarded_run.reading.rules import Rulebook
from tests.made_logs import (
    OOM,
    PEER_CLOSED,
    TIME_LIMIT,
    WATCHDOG,
    bar,
    read,
    steps,
    torchrun_failed,
    traceback,
)

FAILURE = (
    steps(1, 5) + traceback(OOM, "[rank1]: ") + traceback(PEER_CLOSED, "[rank0]: ") + torchrun_failed(1, 1)
)
PIECES = [
    *FAILURE.splitlines(keepends=True),
    *(WATCHDOG, TIME_LIMIT, bar(3, 9), bar(4, 9, "Epoch 1: ", ", loss=nan"), "Training complete\n", "(Pdb) "),
    *(
        "Saving checkpoint to a/step_9\n",
        "\x1b[31m",
        "\r",
        "\r\n",
        "\b",
        "9" * 30,
        "step ",
        "loss ",
        "1/",
        "0..",
    ),
]


def fed(chunks):
    account = Account(Rulebook.load())
    for chunk in chunks:
        account.feed("log", chunk, 0.0)
    account.close(0.0)
    return account.diagnose(), account.progress, account.signs()


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.lists(st.sampled_from(PIECES).map(str.encode) | st.binary(max_size=6), max_size=40), st.integers(1, 90)
)
def test_any_bytes_in_any_chunks_give_one_result(pieces, size):
    data = b"".join(pieces)
    assert fed(data[start : start + size] for start in range(0, len(data), size)) == fed([data])


@pytest.mark.parametrize(
    "spoil",
    [
        lambda data: data.replace(b"\n", b"\r\n"),
        lambda data: b"\xef\xbb\xbf" + data.replace(b"main()", b"ma\xff\xfein()"),
        lambda data: data.replace(b"out of", b"\x1b[1;31mout\x1b[0m of").replace(b"[rank", b"\x1b[36m[rank"),
        lambda data: data.replace(b"  ", b"").replace(b"host:", b"  host :"),
        lambda data: data.rstrip(),
    ],
)
def test_a_log_as_it_is_really_saved(spoil):
    found = read(spoil(FAILURE.encode())).diagnose()
    assert (found.cause, found.rank, found.last_step, found.evidence[0].line) == ("gpu-oom", 1, 5, 12)


@pytest.mark.parametrize("offset", [0, (256 << 10) - 30, 700_001])
def test_an_error_is_found_anywhere_in_a_huge_line(offset):
    found = read(b"x" * offset + b" " + OOM.encode() + b" y" * 500_000 + b"\n").diagnose()
    assert (found.cause, found.evidence[0].line) == ("gpu-oom", 1)
    assert "CUDA" in found.evidence[0].text[:40] and len(found.evidence[0].text) <= 4000


def test_an_alarm_lapses_with_progress():
    account = read(steps(1, 2) + traceback(OOM, caught=True))
    assert [(alarm.cause, alarm.uncaught, alarm.death) for alarm in account.signs().alarms] == [
        ("gpu-oom", False, False)
    ]
    account.feed("stdout", steps(3, 3).encode(), 0.5)
    assert account.signs().alarms == ()


def test_a_step_that_raced_an_uncaught_error_leaves_its_alarm():
    (alarm,) = read(steps(1, 2) + traceback(OOM, "[rank1]: ") + steps(3, 3)).signs().alarms
    assert (alarm.rank, alarm.uncaught, alarm.death) == (1, True, False)


def test_only_the_launcher_itself_tells_of_a_death():
    def deaths(text):
        return [(alarm.launcher, alarm.rank) for alarm in read(text).signs().alarms if alarm.death]

    line = torchrun_failed(1, -9).splitlines(keepends=True)[0]
    assert deaths("".join(f"{name}Error: x\n" for name in "abcdefghijk") + line) == [("torchrun", 1)]
    assert deaths("[default0]:" + line) == deaths("srun: error: n2: task 1: Killed\n") == []
    assert deaths(steps(1, 1) + line + steps(2, 2)) == []


def test_memory_stays_flat():
    def word(number):
        return "".join(chr(97 + int(digit)) for digit in str(number))

    def feed(numbers):
        for n in numbers:
            text = traceback(f"ValueError: {word(n)}", caught=True) + bar(1, n + 2, f"{word(n)}: ")
            account.feed("log", f"{text}\n{word(n)} loss 1.5\nstep {n} loss 2.0\n".encode(), float(n))
        gc.collect()
        return sys.getallocatedblocks()

    account = Account(Rulebook.load())
    settled, later = feed(range(1000)), feed(range(1000, 2000))
    assert later - settled < 500
