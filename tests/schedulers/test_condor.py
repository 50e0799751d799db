"""The HTCondor adapter, against the ads of a real HTCondor 23."""

import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from guarded_run.causes import Cause
from guarded_run.schedulers.condor import Condor
from guarded_run.schedulers.condor_ads import Ad, avoiding
from guarded_run.schedulers.protocol import Changes, Interruption

SAMPLES = Path(__file__).parent / "samples"
STARTED = 1798900327
LISTED = {"TransferCheckpoint": '"out, guarded-runs"'}
NO_LIMITS = {"AllowedExecuteDuration": "undefined", "MaxRuntime": "undefined"}
ELSEWHERE = Changes(exclude=("e1.lab",))


class Slot:
    def __init__(self, path, name="dir_22526"):
        self.path, self.scratch = path, path / name
        self.run_dir = self.scratch / "guarded-runs" / "condor-1.0"
        for folder in (self.run_dir, self.scratch / "out"):
            folder.mkdir(parents=True)
        self.command("condor_chirp", f'echo "$@" >> {path}/chirped; echo true')

    def command(self, name, body):
        (self.path / name).write_text(f"#!/bin/sh\n{body}\n")
        (self.path / name).chmod(0o755)

    def condor(self, iwd=None, **attributes):
        attributes = {"JobCurrentStartDate": int(time.time())} | attributes
        lines = "".join(f"{name} = {value}\n" for name, value in attributes.items())
        (self.scratch / ".job.ad").write_text((SAMPLES / "condor-job.ad").read_text() + lines)
        (self.scratch / ".machine.ad").write_text((SAMPLES / "condor-machine.ad").read_text())
        environ = {"_CONDOR_BIN": self.path, "_CONDOR_SCRATCH_DIR": self.scratch, "PATH": ""}
        environ |= {"_CONDOR_JOB_IWD": iwd or self.scratch, "_CONDOR_JOB_AD": self.scratch / ".job.ad"}
        environ |= {"_CONDOR_MACHINE_AD": self.scratch / ".machine.ad"}
        return Condor({name: str(value) for name, value in environ.items()})


@pytest.fixture
def slot(tmp_path):
    return Slot(tmp_path)


@pytest.mark.parametrize(
    ("attributes", "limit"),
    [
        ({}, None),
        ({"MaxRuntime": 7200, "AllowedJobDuration": 600}, 600),
        ({"JobFlavour": '"workday"'}, 28800),
        ({"MaxRuntime": "(60 * 60) * 1.5"}, 5400),
        ({"MaxRuntime": "2 * Hours"}, None),
    ],
)
def test_the_nearest_limit_is_the_deadline(slot, attributes, limit):
    condor = slot.condor(**NO_LIMITS | attributes, JobCurrentStartDate=STARTED)
    assert condor.allocation().deadline == (limit and STARTED + limit)
    assert bool(condor.arrive(slot.run_dir)) == bool(attributes and not limit)
    assert (condor.run_id(), condor.allocation().nodes) == ("condor-1.0", ("e1.lab",))


def test_the_execute_limit_runs_from_this_process_and_not_from_the_match(slot):
    allocation = slot.condor(MaxRuntime="undefined", JobCurrentStartDate=1000).allocation()
    assert allocation.deadline - allocation.started_at == pytest.approx(3600)
    assert time.time() - 7200 < allocation.started_at < time.time()


def test_an_ad_from_a_restored_sandbox_gives_no_deadline_in_the_past(tmp_path):
    condor = Slot(tmp_path, "dir_9").condor(**NO_LIMITS | {"MaxRuntime": 600}, JobCurrentStartDate=1000)
    assert condor.allocation().deadline > time.time() and condor.restarts == 1


def test_a_checkpoint_exit_answers_the_execute_limit(slot):
    assert slot.condor().requeue(slot.run_dir, Cause.WALLTIME, ELSEWHERE).exit_code == 85
    assert slot.condor().allocation().leave_with is None
    assert not (slot.path / "chirped").exists()


def test_a_sandbox_moves_by_a_checkpoint_exit_and_then_75(slot):
    done = slot.condor(**LISTED).requeue(slot.run_dir, Cause.GPU_HARDWARE, ELSEWHERE)
    assert (done.exit_code, done.changed) == (85, ("+ avoid e1.lab",))
    assert slot.condor(**LISTED).allocation().leave_with == 75
    restored = Slot(slot.path, "dir_9")
    (slot.scratch / ".guarded-run-moves").rename(restored.scratch / ".guarded-run-moves")
    assert restored.condor(**LISTED).allocation().leave_with is None


def test_a_job_on_shared_storage_leaves_with_75_and_twice_the_memory(slot):
    done = slot.condor(iwd=slot.path).requeue(slot.path / "run", Cause.HOST_OOM, Changes(more_memory=True))
    assert done.exit_code == 75
    assert "set_job_attr RequestMemory 256" in (slot.path / "chirped").read_text()


@pytest.mark.parametrize(
    ("attributes", "obstacle"),
    [
        ({}, "sandbox would be lost"),
        (LISTED | {"SuccessCheckpointExitCode": "undefined"}, "sandbox would be lost"),
        ({"TransferCheckpoint": '"out"'}, "does not hold it"),
        ({"TransferCheckpoint": '"model,guarded-runs"'}, "model is listed for transfer but missing"),
        (LISTED | {"NumJobCompletions": 3}, "on_exit_remove"),
        (LISTED | {"OnExitRemove": "true"}, "on_exit_remove"),
        (LISTED | {"WantIOProxy": "false"}, "WantIOProxy"),
    ],
)
def test_no_route_is_taken_that_loses_the_sandbox_or_the_change(slot, attributes, obstacle):
    assert obstacle in slot.condor(**attributes).requeue_obstacle(slot.run_dir, Cause.GPU_HARDWARE, ELSEWHERE)


def test_a_chirp_that_fails_with_exit_code_0_is_an_obstacle(slot):
    slot.command("condor_chirp", "echo '(null)'")
    assert "cannot read" in slot.condor(**LISTED).requeue_obstacle(
        slot.run_dir, Cause.GPU_HARDWARE, ELSEWHERE
    )


@pytest.mark.parametrize(
    ("answer", "expected"),
    [
        ("exit 1", Interruption(Cause.PREEMPTED, comes_back=True)),
        ("echo JobStatus = 3", Interruption(Cause.CANCELLED)),
        ("echo JobStatus = 5; echo HoldReasonSubCode = 102", Interruption(Cause.HOST_OOM, comes_back=True)),
        ("echo JobStatus = 5; echo HoldReasonCode = 47", Interruption(Cause.WALLTIME, comes_back=True)),
    ],
)
def test_why_term_came(slot, answer, expected):
    slot.command("condor_q", answer)
    assert slot.condor().why_signalled() == expected


def test_a_host_name_from_a_log_cannot_become_an_expression():
    assert avoiding(['x") || true || ("', "e1"]).count('"e1")') == 2
    assert "true" not in avoiding(['x") || true || ("', "e1"])


@given(st.text('A ="\\\n-1.e,', max_size=30))
def test_an_ad_gives_a_value_of_the_right_type_or_none(text):
    ad = Ad(f"A = {text}")
    assert isinstance(ad.number("a"), int | None) and isinstance(ad.text("a"), str | None)
    assert all(ad.files("a") or ())
