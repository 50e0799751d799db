import subprocess
import sys

from guarded_run.schedulers import job_logs


def test_an_emptied_log_gets_its_earlier_text_back(tmp_path):
    log = tmp_path / "slurm-7.out"
    log.write_bytes(b"start\n\xff step 1\n")
    job_logs.save(log, tmp_path)
    log.write_bytes(log.read_bytes() + b"requeued\n")
    job_logs.save(log, tmp_path)
    log.write_bytes(b"start\n")
    assert job_logs.restore(log, tmp_path)
    assert log.read_bytes() == b"start\n\xff step 1\nrequeued\nstart\n"
    assert list(tmp_path.iterdir()) == [log]
    assert not job_logs.restore(log, tmp_path)


def test_a_log_that_was_appended_to_is_left_alone(tmp_path):
    log = tmp_path / "slurm-7.out"
    log.write_text("step\n" * 100_000)
    job_logs.save(log, tmp_path)
    log.write_text("step\n" * 100_000 + "start\n")
    job_logs.restore(log, tmp_path)
    assert log.read_text() == "step\n" * 100_000 + "start\n"


def test_output_redirected_by_the_script_goes_on_after_what_was_put_back(tmp_path):
    log = tmp_path / "train.log"
    log.write_text("earlier\n")
    job_logs.save(log, tmp_path)
    program = (
        "import pathlib; from guarded_run.schedulers.job_logs import *\n"
        "for log in log_files([]): restore(log, pathlib.Path())\n"
        "print('later')"
    )
    with log.open("w") as output:
        subprocess.run(
            [sys.executable, "-c", program], stdout=output, stderr=output, cwd=tmp_path, check=True
        )
    assert log.read_text() == "earlier\nlater\n"


def test_without_a_saved_copy_the_log_is_rebuilt_from_the_attempts(tmp_path):
    for number in (1, 2):
        (tmp_path / f"attempt-{number}").mkdir()
        (tmp_path / f"attempt-{number}/output.log").write_text(f"step {number}\n")
    log = tmp_path / "slurm-7.out"
    log.write_text("start\n")
    for _ in range(2):
        job_logs.rebuild([log], tmp_path)
        assert log.read_text() == "step 1\nstep 2\nstart\n"
