"""`guarded-run submit`, up to the command that it would run."""

import pytest

from tests.support import GUARD

COMMANDS = {
    "sbatch": "exit 9",
    "scontrol": "echo ClusterName = lab",
    "qsub": "exit 9",
    "qstat": "echo Server: s",
}
JOB = "guarded-run -- python train.py\n"


@pytest.fixture
def submit(work):
    for name, body in COMMANDS.items():
        (work.path / name).write_text(f"#!/bin/sh\n{body}\n")
        (work.path / name).chmod(0o755)
    work.env["PATH"] = str(work.path)

    def submit(script, *words):
        (work.path / "job").write_bytes(
            script if isinstance(script, bytes) else f"#!/bin/bash\n{script}".encode()
        )
        done = work.call([GUARD, "submit", *words])
        assert not list(work.path.glob("xdg-state/guarded-run/jobs/*"))
        return done

    return submit


@pytest.mark.parametrize(
    ("directives", "added"),
    [
        ("#SBATCH -N 2", "--open-mode=append --requeue"),
        ("#SBATCH --no-requeue --open-mode truncate", ""),
        ("#SBATCH --export=NONE --no-requeue", "--open-mode=append --export=GUARDED_RUN_MAILBOX"),
    ],
)
def test_slurm_gets_what_the_user_has_not_decided(submit, directives, added):
    done = submit(f"{directives}\n{JOB}", "--dry-run", "job", "--lr", "1", "--", "-t", "9")
    assert done.stdout.split() == f"sbatch -t 9 --parsable {added} job --lr 1".split()


def test_pbs_keeps_the_scripts_own_variables_and_prints_no_secret(submit):
    done = submit(f"#PBS -v SEED=3,HF_TOKEN=hf_{'Zq8' * 12}\n{JOB}", "--dry-run", "job")
    assert done.stdout.startswith("qsub -v 'SEED=3,HF_TOKEN=[redacted]")
    assert "Zq8" not in done.stdout + done.stderr


def test_an_error_of_check_stops_it(submit):
    script = "#SBATCH -N 1\ntorchrun --nproc-per-node 2 train.py | tee log \\\n --lr 3\n"
    done = submit(script, "--dry-run", "job")
    assert (done.returncode, done.stdout) == (1, "") and "--no-check" in done.stderr
    assert submit(script, "--dry-run", "--no-check", "job").returncode == 0


@pytest.mark.parametrize(
    ("script", "words", "message"),
    [
        (JOB, [], "name a job script"),
        (JOB, ["missing"], "missing: No such file"),
        (JOB, ["/dev/stdin"], "not a file"),
        (JOB, ["job", "--dry-run"], "put --dry-run before"),
        (JOB, ["--no-check", "job", "--", "--wait"], "--wait cannot be looked after"),
        ("#PBS -N a\n", ["--no-check", "job", "one"], "use -v NAME=VALUE"),
        (b"executable = a\r\nqueue\r\n", ["--no-check", "job"], "condor_submit is not on PATH"),
        ("#SBATCH -N 1\n".encode("utf-16"), ["job"], "save it as UTF-8"),
        (b"#" * (5 << 20), ["job"], "4 MiB"),
        (JOB, ["--no-check", "job"], "sbatch ended with exit code 9"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else "",
)
def test_bad_input_gets_one_line(submit, script, words, message):
    done = submit(script, *words)
    assert (done.returncode, done.stderr.count("\n")) == (125, 1) and message in done.stderr
