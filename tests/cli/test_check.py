import json
import socket

import pytest

from tests.support import GUARD, ROOT

TOKEN = "hf_" + "a1B2" * 8


def check(work, *arguments, **options):
    return work.call([GUARD, "check", *map(str, arguments)], **options)


def test_reads_a_script_and_never_runs_it(work):
    script = "#SBATCH -t 90\nA=$(touch ran)\nCUDA_VISIBLE_DEVICE=0 trl sft --output_dir out\n"
    (work.path / "job.sh").write_text(script)
    done = check(work, "job.sh", "--json")
    report = json.loads(done.stdout)
    assert done.returncode == 1
    assert [(one["severity"], one["file"], one["line"]) for one in report["findings"]] == [
        ("error", "job.sh", 3)
    ]
    assert report["detected"]["scheduler"].startswith("slurm")
    assert report["detected"]["deadline"].startswith("90")
    assert report["detected"]["resumes"] == "yes, the guard adds --resume_from_checkpoint"
    assert not (work.path / "ran").exists()


def test_finds_a_port_that_is_really_taken(work):
    with socket.create_server(("127.0.0.1", 0)) as server:
        command = ["--", "torchrun", "--master-port", server.getsockname()[1], "t.py"]
        done = check(work, *command)
    assert (done.returncode, "is taken" in done.stdout) == (1, True)
    assert check(work, *command).returncode == 0


@pytest.mark.parametrize("options", [[], ["--json"]])
def test_prints_no_secret_and_no_escape_sequence(work, options):
    script = f"python t.py --token {TOKEN} | tee a --key={TOKEN}\n--password=hunter2hunter2\n--a\x1b[2J\n"
    done = check(work, *options, "-", input=script)
    assert "secret" in done.stdout
    assert not any(text in done.stdout for text in (TOKEN, "hunter2", "\x1b", "\\u001b"))


@pytest.mark.parametrize(
    ("arguments", "text"),
    [
        ([], "give one job script"),
        (["--"], "give one job script"),
        (["torchrun", "t.py"], "after --"),
        (["missing.sh"], "No such file"),
        (["."], "is a folder"),
        (["/dev/zero"], "larger than 256 KiB"),
        (["/dev/null"], "is empty"),
        (["wide.sh"], "UTF-16"),
        (["t.py"], "is Python"),
    ],
)
def test_bad_input_gets_one_line(work, arguments, text):
    (work.path / "wide.sh").write_text("python t.py", encoding="utf-16")
    (work.path / "t.py").write_text("print(1)")
    done = check(work, *arguments)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (125, "", 1)
    assert text in done.stderr


def test_the_project_s_own_job_scripts_have_no_errors(work):
    scripts = [
        path for path in (ROOT / "config").rglob("*") if path.suffix in (".sh", ".sbatch", ".pbs", ".sub")
    ]
    assert scripts
    assert [path.name for path in scripts if check(work, path).returncode] == []
