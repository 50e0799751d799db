import pytest

from guarded_run.judging.account import Account
from guarded_run.judging.verdicts import Verdict
from guarded_run.reading.origins import Layout, Origin
from guarded_run.reading.rules import Rulebook
from tests.made_logs import (
    CANCELLED,
    OOM,
    PEER_CLOSED,
    TIME_LIMIT,
    WATCHDOG,
    bar,
    mpirun_failed,
    read,
    steps,
    torchrun_failed,
    traceback,
)

VICTIM = traceback(PEER_CLOSED, "[rank0]: ")
BUG = traceback("ValueError: boom", "[rank1]: ")
CHAIN = "\nDuring handling of the above exception, another exception occurred:\n\n"
TASK_FAILED = "srun: error: n2: task 1: Exited with exit code 1\n"
HYDRA = "Error executing job with overrides: []\n"
RAY_TASK = "ray.exceptions.RayTaskError(KeyError): \x1b[36mray::main_task()\x1b[39m (pid=7, ip=10.0.0.2)"
KILL = Verdict(state="deadlocked", action="kill", reason="all ranks wait")


@pytest.mark.parametrize(
    ("text", "cause", "rank"),
    [
        (BUG + VICTIM + torchrun_failed(1, -6), "user-error", 1),
        (VICTIM + BUG + torchrun_failed(0, 1), "user-error", 1),
        (VICTIM + torchrun_failed(1, -9), "host-oom", 1),
        (VICTIM + torchrun_failed(1, -11, rank=9), "native-crash", 9),
        (VICTIM + torchrun_failed(1, -6), "native-crash", 1),
        (VICTIM + torchrun_failed(1, 7), "unknown", 1),
        (VICTIM + torchrun_failed(0, 1), "network", None),
        (VICTIM + mpirun_failed(1, 11), "native-crash", 1),
        (traceback("ValueError: boom") + "  Process name: [[4,1],1]\n", "user-error", 1),
        (VICTIM + "guarded-run: task 1 on n2 exited with code 139\n", "native-crash", 1),
        (BUG + steps(6, 99) + "Training complete\n" + torchrun_failed(1, 1), "user-error", 1),
        (traceback(OOM, "[default1]:") + steps(6, 99) + torchrun_failed(1, 1), "gpu-oom", 1),
        (traceback(OOM, "[rank3]: ") + WATCHDOG + torchrun_failed(0, -6), "gpu-oom", 3),
        (WATCHDOG + BUG + torchrun_failed(0, -6), "collective-timeout", None),
        (BUG + TIME_LIMIT, "user-error", 1),
        (TIME_LIMIT + BUG + torchrun_failed(1, -9), "walltime", None),
        (CANCELLED + VICTIM + BUG, "cancelled", None),
        (TASK_FAILED + CANCELLED + "srun: error: n1: task 0: Terminated\n", "unknown", 1),
        (VICTIM + "srun: error: Node failure on n4\n" + CANCELLED, "node-failure", None),
        (BUG + "slurmstepd: error: Detected 1 oom_kill event in StepId=1.0\n", "host-oom", None),
        (traceback(OOM, caught=True) + CHAIN + traceback("RuntimeError: stage 1 broke"), "gpu-oom", None),
        (traceback("KeyError: 1", caught=True) + CHAIN + traceback(OOM), "gpu-oom", None),
        (traceback(PEER_CLOSED, caught=True) + CHAIN + traceback("TypeError: in handler"), "network", None),
        (traceback("ImportError: no apex", caught=True) + BUG, "user-error", 1),
        (traceback(OOM, caught=True) + steps(6, 9) + BUG, "user-error", 1),
        (traceback(OOM) + steps(6, 9) + torchrun_failed(1, -9), "host-oom", 1),
        (traceback("ValueError: boom") + "Training finished\n", "user-error", None),
        (bar(3, 9, "Steps: ") + traceback(OOM, "[rank2]: "), "gpu-oom", 2),
        (traceback(OOM, caught=True) + steps(6, 6), "none", None),
        (traceback(OOM) + steps(6, 9), "none", None),
        (BUG + torchrun_failed(1, 1) + steps(3, 9), "none", None),
        (
            "Exception ignored in: <function A.__del__>\n" + traceback("TypeError: x", caught=True),
            "none",
            None,
        ),
        ("Training complete\n" + VICTIM + "terminate called without an active exception\n", "none", None),
        ("Training complete\n" + traceback("ImportError: no onnx"), "environment", None),
        ("Training complete\n" + HYDRA + traceback("KeyError: 1", caught=True), "user-error", None),
        (
            traceback(RAY_TASK) + '  File "/work/a.py", line 2, in fit\n    f()\nKeyError\n',
            "user-error",
            None,
        ),
        (bar(3, 9, "Steps: ") + "Killed\n", "host-oom", None),
        (traceback("KeyError: 1", caught=True, inner='"util.py", line 3, in _run_finalizers'), "none", None),
        ("[skip] cannot load a.ckpt: CUDA error: invalid device ordinal\n", "none", None),
        (traceback("RuntimeError: CUDA error: invalid device ordinal, not retrying"), "gpu-mapping", None),
        ("a.py:9: UserWarning: CUDA initialization: Found no NVIDIA driver on your system\n", "none", None),
    ],
)
def test_the_cause_and_not_its_consequences(text, cause, rank):
    found = read(steps(1, 5) + text).diagnose()
    assert (found.cause, found.rank) == (cause, rank)


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        (0, "none"),
        (3, "unknown"),
        (127, "environment"),
        (137, "host-oom"),
        (139, "native-crash"),
        (143, "cancelled"),
    ],
)
def test_an_exit_code_alone(code, cause):
    assert read(traceback(OOM, caught=True) + steps(1, 20)).diagnose(exit_code=code).cause == cause


def test_a_bare_sigkill_is_only_probably_memory():
    bare = read(torchrun_failed(1, -9)).diagnose()
    assert ("probably" in bare.headline, bare.facts["probable"], bare.host) == (True, "1", "n2")
    confirmed = read(torchrun_failed(1, -9) + "Detected 1 oom_kill event in StepId=1.0\n").diagnose()
    assert ("probable" in confirmed.facts, confirmed.rank) == (False, 1)


def test_srun_names_the_host_of_a_nodes_launcher():
    text = traceback("ValueError: boom", "[rank3]: ") + torchrun_failed(1, 1, 3, "localhost") + TASK_FAILED
    found = read(text, Layout(launcher="torchrun", nodes=2, ranks_per_node=2)).diagnose()
    assert (found.rank, found.host) == (3, "n2")


def test_interleaved_tracebacks_are_untangled_and_grouped():
    ranks = [traceback(OOM if rank == 70 else PEER_CLOSED, f"[rank{rank}]: ") for rank in range(89)]
    found = read(
        "".join("".join(row) for row in zip(*(r.splitlines(True) for r in ranks), strict=True))
    ).diagnose()
    assert (found.cause, found.rank, [group.count for group in found.groups]) == ("gpu-oom", 70, [1, 88])
    assert found.groups[0].lines == ('File "/work/model.py", line 9, in forward',)
    assert found.evidence[0].line == 6 * 89 + 71


def test_the_signature_survives_other_numbers():
    def signature(error):
        return read(traceback(error)).diagnose().signature

    assert signature("ValueError: pid 12 at 0x7f3a") == signature("ValueError: pid 345 at 0x11bc")
    assert signature("ValueError: one") != signature("ValueError: two")


def test_a_startup_error_with_more_ranks_than_gpus():
    crowded = Layout(launcher="openmpi", ranks_per_node=8, gpus_per_node=4)
    assert read(traceback("IndexError: list index out of range"), crowded).diagnose().cause == "gpu-mapping"
    assert read(traceback("NameError: name 'x' is not defined"), crowded).diagnose().cause == "user-error"


def test_a_hang_in_the_first_collective_gets_p2p_advice_only_without_nvlink():
    text = (
        "n1:7:9 [0] NCCL INFO Channel 00/0 : 0[0] -> 1[1] via P2P/IPC\nn1:7:9 [0] NCCL INFO Init COMPLETE\n"
    )
    found = read(text).diagnose()
    assert (found.cause, "NCCL_P2P_DISABLE=1" in found.advice[0]) == ("stall", True)
    with_nvlink = read("n1:7:9 [0] NCCL INFO Pattern 4, type NVL/PIX\n" + text).diagnose()
    assert (with_nvlink.cause, "P2P" in "".join(with_nvlink.advice)) == ("stall", False)


@pytest.mark.parametrize(
    ("free", "allocated", "unallocated", "advice"),
    [
        ("1 GiB", "70 GiB", "8 GiB", "expandable_segments"),
        ("1 GiB", "9 GiB", "90 MiB", "nvidia-smi"),
        ("1 GiB", "77 GiB", "90 MiB", "Halve"),
    ],
)
def test_advice_on_gpu_memory_follows_the_figures(free, allocated, unallocated, advice):
    error = (
        f"{OOM} GPU 0 has a total capacity of 80 GiB of which {free} is free. Of the allocated memory "
        f"{allocated} is allocated by PyTorch, and {unallocated} is reserved by PyTorch but unallocated."
    )
    found = read(traceback(error)).diagnose()
    assert (found.facts["tried_to_allocate_mib"], advice in found.advice[0]) == ("2048", True)


def test_an_earlier_error_beats_a_stall_but_the_guards_own_kill_does_not():
    assert read(BUG).diagnose(verdict=KILL).cause == "user-error"
    account = read(steps(1, 3) + traceback("KeyError: 1", caught=True))
    account.stopping()
    account.feed("log", (BUG + torchrun_failed(1, -9)).encode(), 9.0)
    found = account.diagnose(verdict=KILL)
    assert (found.cause, found.headline, found.evidence[-1].text) == (
        "stall",
        "all ranks wait",
        "KeyError: 1",
    )


def test_files_read_one_after_the_other_have_no_order():
    account = Account(Rulebook.load())
    for rank, text in enumerate([steps(1, 9) + WATCHDOG, steps(1, 4) + traceback(OOM), steps(1, 8)]):
        account.feed(f"rank-{rank}", text.encode(), 0.0, Origin(rank=rank))
    found = account.diagnose()
    assert (found.cause, found.rank, found.last_step, found.evidence[0].source) == ("gpu-oom", 1, 9, "rank-1")


@pytest.mark.parametrize(
    "prefix", ["[pod/trainer-0/main] ", "trainer-1  | ", "(worker1, rank=1, pid=7) ", "> "]
)
def test_a_traceback_behind_an_unknown_prefix(prefix):
    found = read(traceback("ValueError: boom", prefix) + "other output\n" * 300).diagnose()
    assert (found.cause, found.groups[0].lines) == (
        "user-error",
        ('File "/work/model.py", line 9, in forward',),
    )


def test_a_loader_workers_error_is_found_inside_its_wrapper():
    inner = traceback("KeyError: 'label'", "[rank1]: ", caught=True, inner='"/work/data.py", line 3, in get')
    wrapper = traceback("KeyError: Caught KeyError in DataLoader worker process 0.", "[rank1]: ")
    found = read(wrapper + inner.replace("Traceback", "Original Traceback")).diagnose(exit_code=1)
    assert (found.headline, found.rank, "/work/data.py" in found.advice[0]) == ("KeyError: 'label'", 1, True)


def test_an_error_that_was_outlived_once_is_no_failure_at_the_end_of_a_log():
    caught = traceback(OOM, caught=True)
    assert read(steps(1, 2) + caught).diagnose().cause == "gpu-oom"
    assert read(caught + steps(1, 2) + caught).diagnose().cause == "none"
    assert read(caught + steps(1, 2) + traceback(OOM)).diagnose().cause == "gpu-oom"


def test_a_lost_peer_after_the_last_step_is_teardown():
    assert read(steps(99, 100) + PEER_CLOSED).diagnose().cause == "none"
    assert read(steps(98, 99) + PEER_CLOSED).diagnose().cause == "network"


def test_sruns_own_exit_code_hides_no_error():
    error = traceback("RuntimeError: CUDA error: uncorrectable ECC error encountered")
    found = read(error + steps(1, 5) + TASK_FAILED + CANCELLED).diagnose(exit_code=143)
    assert (found.cause, found.rank, found.host) == ("gpu-hardware", 1, "n2")


@pytest.mark.parametrize("before", [VICTIM, WATCHDOG, CANCELLED])
def test_a_lost_guard_is_a_lost_node(before):
    found = read(before + "guarded-run: the guard on n3 is lost\n").diagnose(exit_code=1)
    assert (found.cause, found.host) == ("node-failure", "n3")


def test_an_outlived_error_may_quote_other_data_the_next_time():
    first, second = (
        traceback(f"ValueError: no answer was found in the reply: {x}", caught=True) for x in "ab"
    )
    assert read(first + steps(1, 2) + second).diagnose().cause == "none"


def test_a_tailed_files_backlog_does_not_outlive_an_error_but_later_steps_do():
    account = Account(Rulebook.load())
    account.feed("err", traceback("ValueError: boom").encode(), 1.0)
    account.feed("file", steps(1, 40).encode(), 9.0)
    assert (account.signs().alarms[0].uncaught, account.diagnose(exit_code=1).cause) == (True, "user-error")
    account.feed("file", steps(41, 41).encode(), 11.5)
    assert account.signs().alarms == ()


def test_the_warning_of_every_first_barrier_is_no_hang():
    warning = "[rank1]:[W1031 ProcessGroupNCCL.cpp:1] using GPU 1 to perform barrier as devices are unknown\n"
    assert read(warning).diagnose().cause == "none"
