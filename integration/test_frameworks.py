"""Real Hugging Face Trainer and Lightning jobs, with no change to their code and no settings."""

import json
import sys

import pytest

from tests.support import ROOT, Workplace

JOBS = ROOT / "integration" / "jobs"
TRAINER = [
    *(sys.executable, JOBS / "hf_trainer.py", "--max_steps", "12", "--save_steps", "4", "--use_cpu"),
    *("--per_device_train_batch_size", "8", "--learning_rate", "0.01", "--step_seconds", "0.15"),
]
LIGHTNING = [sys.executable, JOBS / "lightning_job.py", "--step-seconds", "0.05"]

pytestmark = pytest.mark.xdist_group("frameworks")


def result(folder):
    return json.loads((folder / "result.json").read_text())


@pytest.fixture(scope="module")
def undisturbed(tmp_path_factory):
    work = Workplace(tmp_path_factory.mktemp("undisturbed"))
    assert work.call([*TRAINER, "--output_dir", "out"]).returncode == 0
    return result(work.path / "out")


def test_the_trainer_passes_over_a_half_written_checkpoint_and_an_older_run_s(work, undisturbed):
    older = work.path / "out" / "checkpoint-900"
    older.mkdir(parents=True)
    (older / "trainer_state.json").write_text("{}")
    (older / "optimizer.pt").write_text("from another run")
    done = work.guard([*TRAINER, "--output_dir", "out", "--fault", "kill-while-saving", "--fault_step", "8"])
    assert done.returncode == 0, done.stderr
    assert work.summary["attempts"][1]["command"][-2:] == ["--resume_from_checkpoint", "out/checkpoint-4"]
    assert result(work.path / "out") == undisturbed
    assert "checkpoint-900 from an earlier run" in done.stderr


def test_the_trainer_s_batch_is_halved_with_allow_tuning(work, undisturbed):
    done = work.guard([*TRAINER, "--output_dir", "out", "--largest_batch", "4"], "--allow-tuning")
    assert (done.returncode, work.causes) == (0, ["gpu-oom", "none"])
    tuned = result(work.path / "out")
    assert (tuned["micro_batch"], tuned["global_batch"]) == (4, undisturbed["global_batch"])
    assert tuned["weights"] == pytest.approx(undisturbed["weights"], abs=1e-5)


def test_an_unknown_model_s_batch_is_left_alone(work):
    done = work.guard([*TRAINER, "--output_dir", "out", "--largest_batch", "4"])
    assert (done.returncode, work.causes) == (1, ["gpu-oom"])
    assert "--per_device_train_batch_size 4" in work.summary["next_command"]


def test_lightning_resumes_through_the_script_s_own_option(work):
    assert work.call([*LIGHTNING, "--out", "plain"]).returncode == 0
    done = work.guard([*LIGHTNING, "--out", "out", "--fault", "kill", "--fault-step", "20"])
    assert done.returncode == 0, done.stderr
    checkpoint = "out/lightning_logs/version_0/checkpoints/epoch=1-step=16.ckpt"
    assert work.summary["attempts"][1]["command"][-2:] == ["--continue-from", checkpoint]
    assert result(work.path / "out") == result(work.path / "plain")
