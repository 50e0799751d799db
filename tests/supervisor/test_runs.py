"""Restarts, the walltime and the records, on a job that needs no torch."""

import json
import sys

import pytest

from tests.support import GUARD, TRAIN, python, wait_for

TOKEN = "hf_" + "Zq8vLm2Xw9Rt4Yb7Nc1Kd5HfJs3Gp6Ae0U"


def train(*arguments):
    return [sys.executable, TRAIN, "--no-torch", "--out", "out", *arguments]


def saved_step(work):
    return json.loads((work.path / "out/checkpoint.json").read_text())["step"]


def test_a_crash_is_restarted_and_recorded(work):
    done = work.guard(train("--fault", "exception@12"))
    first, second = work.summary["attempts"]
    assert (done.returncode, first["cause"], first["last_step"], first["action"]) == (
        0,
        "user-error",
        11,
        "restart",
    )
    assert (second["first_step"], second["last_step"], second["resumed"]) == (11, 30, True)
    assert "RuntimeError: injected failure" in (work.run_dir / "summary.md").read_text()
    assert "step 11/30" in (work.run_dir / "attempt-1/output.log").read_text()


def test_a_job_that_starts_over_is_stopped_before_it_saves(work):
    done = work.guard(
        train("--fault", "exception@22", "--no-resume", "--save-every", "10", "--step-time", "0.1")
    )
    assert (done.returncode, work.causes, saved_step(work)) == (124, ["user-error", "did-not-resume"], 20)


def test_observe_changes_nothing(work):
    done = work.guard(
        train("--fault", "pause@3", "--fault", "exception@6", "--pause", "3"),
        "--observe",
        "--stall-timeout",
        "1s",
    )
    assert (done.returncode, work.causes) == (1, ["user-error"])
    assert "would end the attempt" in done.stderr
    assert "would restart" in done.stderr


def test_the_walltime_stops_saves_cleans_up_and_continues(work):
    job = train("--steps", "130", "--save-every", "0")
    options = [
        "--resumable",
        "--checkpoint-signal",
        "USR1",
        "--cleanup",
        "echo $GUARDED_RUN_OUTCOME >> cleaned",
    ]
    assert work.guard(job, *options, "--walltime", "8s", "--cleanup-margin", "6s").returncode == 75
    assert (work.summary["outcome"], work.causes) == ("stopped", ["walltime"])
    stopped_at = saved_step(work)
    assert work.guard(job, *options).returncode == 0
    assert work.summary["attempts"][1]["first_step"] == stopped_at + 1
    assert (work.path / "cleaned").read_text().split() == ["stopped", "succeeded"]


def test_a_job_that_could_not_continue_is_not_stopped_early(work):
    assert work.guard(["sleep", "4"], "--walltime", "20s", "--cleanup-margin", "19s").returncode == 0


def test_a_followed_file_gives_the_cause(work):
    script = "echo 'OSError: [Errno 28] No space left on device' > $GUARDED_RUN_ATTEMPT.log; exit 1"
    work.guard(["sh", "-c", script], "--follow", "**/*.log")
    assert work.causes == ["disk-full"]


def test_nan_warns_and_stops_only_on_request(work):
    job = python("import time\nfor step in range(1, 40): print(f'step {step} loss nan'); time.sleep(0.1)")
    assert "--stop-on-nan" in work.guard(job).stderr
    assert work.summary["outcome"] == "succeeded"
    assert (work.guard(job, "--stop-on-nan").returncode, work.causes) == (124, ["numerics"])


def test_exit_0_short_of_the_last_step_is_noted(work):
    done = work.guard(python("for step in range(1, 17): print(f'step {step}/40 loss 0.5')"))
    assert "exited 0 at step 16 of 40" in done.stderr


def test_a_failure_that_a_pipe_hides_is_in_the_summary(work):
    done = work.guard(["sh", "-c", '"$@" | cat', "-", *python("1 / 0")])
    assert (done.returncode, "guarded-run" in done.stderr.splitlines()[-1]) == (0, False)
    assert "pipefail" in (work.run_dir / "summary.md").read_text()


def test_secrets_are_only_in_the_owners_copies(work):
    work.env["DB_PASSWORD"] = "opensesame"
    code = f"import os, sys; raise ValueError(sys.argv[2], os.environ['DB_PASSWORD'], '{TOKEN}')"
    done = work.guard([*python(code), "--access_token", "plainsecret"])
    said = "".join(line for line in done.stderr.splitlines() if line.startswith("guarded-run:"))
    assert "ValueError" in said
    records = {path.name: path.read_text() for path in work.run_dir.rglob("*") if path.is_file()} | {
        "said": said
    }
    leaks = {
        name
        for name, text in records.items()
        for secret in (TOKEN, "opensesame", "plainsecret")
        if secret in text
    }
    assert leaks == {"output.log", "state.json"}
    assert {path.stat().st_mode & 0o077 for path in work.run_dir.rglob("*") if path.name in leaks} == {0}


def test_a_finished_runs_records_are_kept_when_its_folder_is_used_again(work):
    work.guard(["false"])
    work.guard(["true"])
    assert work.causes == ["none"]
    assert json.loads((work.run_dir / "earlier-1/summary.json").read_text())["outcome"] == "failed"


@pytest.mark.parametrize(("last_step", "starts"), [(9, 1), (4, 2)])
def test_a_requeue_after_success_repeats_only_unfinished_training(work, last_step, starts):
    job = python(
        "open('starts', 'a').write('x')\n"
        f"for step in range(1, {last_step} + 1): print(f'step {{step}}/9 loss 0.5')\n"
        "print('Saved checkpoint to out/last.pt')"
    )
    for restarts in "01":
        work.env |= {"SLURM_JOB_ID": "7", "SLURM_RESTART_COUNT": restarts, "PATH": "/nonexistent"}
        work.guard(job)
    assert (len((work.path / "starts").read_text()), len(work.causes)) == (starts, starts)


def test_a_run_goes_on_after_its_guard_was_killed_even_with_a_damaged_state(work):
    guard = work.start(train("--steps", "80"))
    wait_for(lambda: (work.path / "out/checkpoint.json").exists())
    assert "in use by another guard" in work.guard(["true"]).stderr
    guard.kill()
    wait_for(lambda: guard.poll() and not work.processes())
    (work.run_dir / "state.json").write_text('{"comm')
    assert work.guard(train("--steps", "80")).returncode == 0
    assert [attempt["ended_by"] for attempt in work.summary["attempts"]] == ["lost", "job"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--walltime", "soon"], "90s, 10m"),
        (["--progress", "step ("], "step ("),
        (["--run-dir", "/proc/nowhere"], "cannot write the run folder"),
        (["--run-dir", "."], "holds files"),
        (["--config", "missing.toml"], "missing.toml: No such file"),
        (["--max-restart", "1"], "--max-restart"),
    ],
)
def test_bad_input_gets_one_line_before_the_job_starts(work, options, message):
    (work.path / "summary.json").write_text("the user's results")
    done = work.call([GUARD, *options, "--", "touch", "started"])
    assert (done.returncode, len(done.stderr.splitlines())) == (125, 1)
    assert message in done.stderr
    assert not (work.path / "started").exists()
    assert (work.path / "summary.json").read_text() == "the user's results"
