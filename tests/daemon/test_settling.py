"""Which ended jobs the daemon submits again, and what it writes in their summaries."""

import json

import pytest

from guarded_run.causes import Cause
from guarded_run.records.lock import FolderLock
from guarded_run.schedulers.bad_nodes import BadNodes
from guarded_run.schedulers.mailbox import collect
from guarded_run.summary import Attempt

ECC = "Traceback (most recent call last):\nRuntimeError: CUDA error: uncorrectable ECC error encountered\n"
OOM_KILL = (
    "slurmstepd: error: Detected 1 oom-kill event(s) in StepId=1.batch. Some of your processes may have\n"
)
CRASH = 'Traceback (most recent call last):\n  File "train.py", line 3, in <module>\nValueError: no\n'


def ruling(office):
    office.round()
    return office.summary.outcome, office.summary.cause, len(office.submissions)


@pytest.mark.parametrize(
    ("state", "log", "expected"),
    [
        ("NODE_FAIL", "", ("requeued", "node-failure", 2)),
        ("TIMEOUT", "", ("requeued", "walltime", 2)),
        ("PREEMPTED", CRASH, ("requeued", "preempted", 2)),
        ("FAILED", ECC, ("requeued", "gpu-hardware", 2)),
        ("CANCELLED", ECC, ("cancelled", "cancelled", 1)),
        ("DEADLINE", "", ("cancelled", "cancelled", 1)),
        ("FAILED", "", ("failed", "unknown", 1)),
        ("FAILED", CRASH, ("failed", "user-error", 1)),
        ("COMPLETED", "", ("failed", "unknown", 1)),
        (None, ECC, ("failed", "gpu-hardware", 1)),
        ("COMPLETING", "", ("running", "none", 1)),
        ("REQUEUED", "", ("running", "none", 1)),
    ],
)
def test_only_an_explained_end_leads_to_a_new_job(office, state, log, expected):
    office.guard_runs(log=log)
    office.job_is(state)
    assert ruling(office) == expected
    assert ruling(office) == expected


def test_the_lost_node_is_left_out_and_remembered_and_the_log_gives_the_last_step(office):
    office.guard_runs(log="".join(f"step {step}/50 loss 0.5\n" for step in range(1, 18)))
    office.job_is("NODE_FAIL")
    office.round()
    assert "--exclude=n1" in office.submissions[1].split()
    assert BadNodes("lab").current() == ["n1"]
    assert (office.summary.attempts[0].last_step, office.summary.attempts[0].host) == (17, "n1")
    assert "by the daemon" in office.folder.summary_md.read_text()


@pytest.mark.parametrize(("state", "jobs"), [("NODE_FAIL", 2), ("CANCELLED by 1000", 1), ("RUNNING", 1)])
def test_the_accounts_speak_for_a_job_that_squeue_has_forgotten(office, state, jobs):
    office.guard_runs()
    office.job_is(None)
    (office.slurm / "accounts").write_text(f"1|{state}|main|n1|1|1|cpu=1,mem=100M,node=1\n")
    assert ruling(office)[2] == jobs


@pytest.mark.parametrize(
    ("before", "cause"), [("", "host-oom"), (OOM_KILL + "guarded-run: restarting\n", "unknown")]
)
def test_slurms_own_last_lines_are_read(office, before, cause):
    office.guard_runs()
    log = office.path / "slurm-1.out"
    log.write_text(before or OOM_KILL)
    (entry,) = office.registry.entries(print)
    announcement = {
        "run_dir": str(office.folder.path),
        "pid": collect(entry.mailbox, "").pid,
        "node_memory": 1,
    }
    (office.path / entry.mailbox / "job.json").write_text(json.dumps(announcement | {"log": str(log)}))
    office.job_is("FAILED")
    assert ruling(office)[1] == cause


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        ({"minutes": 30}, "work is at stake"),
        ({"max_requeues": 0}, "--max-requeues 0"),
        ({"observe": True}, "--observe"),
        ({"heard_ago": 90000}, "over 1d ago"),
        (
            {
                "earlier": [
                    Attempt(number=n, command=[], cause=Cause.NODE_FAILURE, action="requeue") for n in (1, 2)
                ]
            },
            "--max-requeues 2",
        ),
    ],
)
def test_the_guards_rules_and_budgets_hold(office, run, reason):
    office.guard_runs(**run)
    office.job_is("NODE_FAIL")
    assert ruling(office) == ("failed", "node-failure", 1)
    assert reason in office.summary.attempts[-1].reason
    assert not office.is_watched


def test_long_work_is_continued_if_it_resumes(office):
    office.guard_runs(minutes=30, resumable=True)
    office.job_is("NODE_FAIL")
    assert ruling(office)[2] == 2


def test_a_job_that_its_user_has_submitted_again_gets_no_twin(office):
    office.guard_runs()
    office.job_is("NODE_FAIL")
    office.submit()
    assert ruling(office) == ("failed", "node-failure", 2)


@pytest.mark.parametrize(
    ("outcome", "refused", "state", "expected"),
    [
        ("succeeded", False, "TIMEOUT", ("succeeded", 1)),
        ("failed", False, "OUT_OF_MEMORY", ("failed", 1)),
        ("cancelled", False, "NODE_FAIL", ("cancelled", 1)),
        ("requeued", False, "CANCELLED", ("cancelled", 1)),
        ("requeued", False, None, ("requeued", 1)),
        ("stopped", True, "FAILED", ("requeued", 2)),
        ("stopped", True, "CANCELLED", ("cancelled", 1)),
    ],
)
def test_a_guards_last_word_stands_unless_it_asked_for_a_requeue(office, outcome, refused, state, expected):
    office.guard_runs()
    office.guard_ends(outcome, Cause.WALLTIME, requeue_refused=refused)
    office.job_is(state)
    assert ruling(office)[::2] == expected


@pytest.mark.parametrize("state", ["CANCELLED", "FAILED", None])
def test_a_new_job_that_ends_before_its_guard_starts_is_not_replaced(office, state):
    office.guard_runs()
    office.guard_ends("stopped", Cause.WALLTIME, requeue_refused=True)
    office.job_is("FAILED")
    office.round()
    office.job_is(state, "2")
    assert ruling(office)[::2] == ("cancelled" if state == "CANCELLED" else "failed", 2)
    assert not office.is_watched


def test_nodes_that_keep_failing_before_a_guard_starts_use_up_the_budget(office):
    office.guard_runs()
    for job_id in "123":
        office.job_is("NODE_FAIL", job_id)
        office.round()
    assert ruling(office) == ("failed", "node-failure", 3)


def test_a_guard_that_lives_is_waited_for(office):
    office.guard_runs()
    office.job_is("TIMEOUT")
    lock = FolderLock(office.folder)
    assert ruling(office) == ("running", "none", 1)
    lock.release()
    office.job_is(None)  # what was seen of its end is kept
    assert ruling(office) == ("requeued", "walltime", 2)


def test_a_guard_on_a_lost_node_is_fenced_and_given_time_to_notice(office):
    office.guard_runs(heard_ago=1)
    lock = FolderLock(office.folder)
    office.job_is("NODE_FAIL")
    assert 0 < office.round().again_in < 35
    assert lock.was_taken_over() and len(office.submissions) == 1


def test_a_folder_that_another_job_has_taken_is_left_alone(office):
    office.guard_runs()
    text = office.folder.summary_json.read_text()
    office.folder.summary_json.write_text(text.replace('"pid": ', '"pid": 1'))
    lock = FolderLock(office.folder)
    office.job_is("NODE_FAIL")
    assert ruling(office) == ("running", "none", 1)
    assert not lock.was_taken_over()


def test_a_damaged_run_folder_is_reported_once(office):
    office.guard_runs()
    office.folder.state.write_text("{")
    office.job_is("NODE_FAIL")
    assert ruling(office) == ("running", "none", 1)
    assert "state.json is damaged" in office.said[0] and not office.is_watched


def test_the_user_is_notified_and_no_secret_gets_out(office):
    secret = "hf_" + "Zq8" * 12
    office.guard_runs(
        log=ECC.replace("encountered", f"encountered {secret}"), notify_command="cat > notified"
    )
    office.job_is("FAILED")
    office.round()
    records = [
        office.folder.summary_json,
        office.folder.summary_md,
        office.folder.events,
        office.path / "notified",
    ]
    assert "gpu-hardware" in records[-1].read_text()
    assert secret not in "".join([*office.said, *(path.read_text() for path in records)])
