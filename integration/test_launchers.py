"""A real 2-rank gloo job recovers under real torchrun and mpirun."""

import json
import signal
import sys

import pytest

from tests.support import TRAIN, Workplace, wait_for

LAUNCHERS = {
    "torchrun": ["torchrun", "--standalone", "--nproc-per-node", "2"],
    "mpirun": ["mpirun", "--oversubscribe", "-n", "2"],
}
each_launcher = pytest.mark.parametrize("launcher", LAUNCHERS)


def train(launcher, *arguments, options=()):
    interpreter = [sys.executable] if launcher == "mpirun" else []
    return [*LAUNCHERS[launcher], *options, *interpreter, TRAIN, "--out", "out", *arguments]


def final_weights(work):
    return json.loads((work.path / "out/final.json").read_text())["weights"]


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    work = Workplace(tmp_path_factory.mktemp("undisturbed"))
    work.call(train("mpirun"), check=True)
    return final_weights(work)


@each_launcher
@pytest.mark.xdist_group("undisturbed")
def test_recovery_from_each_kind_of_crash_names_rank_1(work, launcher, undisturbed):
    done = work.guard(
        train(launcher, "--fault", "exception@7", "--fault", "sigkill@14", "--fault", "segfault@22")
    )
    assert done.returncode == 0, done.stderr
    named = [(attempt["cause"], attempt["rank"]) for attempt in work.summary["attempts"]]
    assert named == [("user-error", 1), ("host-oom", 1), ("native-crash", 1), ("none", None)]
    assert "rank 1" in (work.run_dir / "summary.md").read_text()
    assert final_weights(work) == undisturbed
    assert work.processes() == []


@each_launcher
def test_an_error_that_recurs_stops_after_the_second_attempt(work, launcher):
    done = work.guard(train(launcher, "--fault", "exception@8", "--repeat"))
    assert (done.returncode, work.causes) == (1, ["user-error", "user-error"])


@each_launcher
def test_an_error_before_any_step_is_not_retried(work, launcher):
    done = work.guard(train(launcher, "--fault", "exception@0"))
    assert (done.returncode, work.causes) == (1, ["user-error"])


@each_launcher
def test_a_caught_oom_is_left_alone(work, launcher):
    done = work.guard(train(launcher, "--fault", "caught-oom@8", "--fault", "pause@8"))
    assert (done.returncode, work.causes) == (0, ["none"])
    assert "CUDA out of memory" in done.stderr


@pytest.mark.parametrize(
    ("launcher", "options"),
    [
        ("torchrun", ["--redirects", "3", "--log-dir", "logs"]),
        ("torchrun", ["--redirects", "3"]),
        ("torchrun", ["--tee", "3"]),
        ("mpirun", ["-output-filename", "logs:nocopy"]),
        ("mpirun", ["--tag-output"]),
    ],
)
def test_per_rank_output_is_read_and_kept(work, launcher, options):
    work.guard(train(launcher, "--no-torch", "--steps", "200", "--fault", "oom@20", options=options))
    (attempt,) = work.summary["attempts"]
    assert (attempt["cause"], attempt["rank"]) == ("gpu-oom", 1)
    assert attempt["last_step"] >= 1
    assert "CUDA out of memory" in (work.run_dir / "attempt-1/rank-1.log").read_text()
    assert "CUDA out of memory" not in (work.run_dir / "attempt-1/rank-0.log").read_text()


@each_launcher
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_no_process_outlives_the_guard(work, launcher, number):
    guard = work.start(train(launcher, "--no-torch", "--steps", "100000"))
    wait_for((work.path / "out/checkpoint.json").exists)
    guard.send_signal(number)
    assert guard.wait(60) != 0
    wait_for(lambda: not work.processes(), timeout=0 if number == signal.SIGTERM else 30)
