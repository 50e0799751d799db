"""With a healthy job, the guard changes nothing."""

import json
import os
import random
import resource
import signal
import subprocess
import sys

import pytest

from tests.support import GUARD, ROOT, TRAIN, python, wait_for


def test_bytes_stdin_and_exit_code_pass_unchanged(work):
    data = random.Random(1).randbytes(3 << 20) + b"\x1b[31m\r\n\xff no line feed"
    done = work.guard(["sh", "-c", r"cat; printf 'a\rb' >&2"], input=data, text=False)
    assert (done.stdout == data, done.stderr, done.returncode) == (True, b"a\rb", 0)
    assert (work.summary["outcome"], work.causes) == ("succeeded", ["none"])


def test_a_100_mb_line(work):
    with open(work.path / "out", "wb") as out:
        assert work.start(["sh", "-c", r"head -c 100000000 /dev/zero | tr '\0' x"], stdout=out).wait() == 0
    assert (work.path / "out").stat().st_size == 100_000_000
    assert sum(path.stat().st_size for path in work.run_dir.rglob("*")) < 51 << 20


def test_merged_streams_keep_their_order(work):
    script = "for i in $(seq 300); do echo out $i; echo err $i >&2; done"
    done = work.guard(
        ["sh", "-c", script], capture_output=False, stdout=subprocess.PIPE, stderr=subprocess.STDOUT
    )
    assert done.stdout.splitlines() == [f"{stream} {i}" for i in range(1, 301) for stream in ("out", "err")]


@pytest.mark.parametrize(
    ("command", "code"),
    [
        (["sh", "-c", "exit 7"], 7),
        (["sh", "-c", "kill -TERM $$"], 143),
        (["no-such-program"], 127),
        (["/"], 126),
    ],
)
def test_exit_codes(work, command, code):
    done = work.guard(command)
    assert (done.returncode, work.summary["exit_code"], len(work.causes)) == (code, code, 1)
    assert all(line.startswith("guarded-run: ") for line in done.stderr.splitlines())


def test_the_environment_gains_only_what_the_manual_lists(work):
    work.env = {name: value for name, value in work.env.items() if not name.startswith(("LC_", "LANG"))}
    seen = dict(entry.split("=", 1) for entry in work.guard(["env", "-0"]).stdout.split("\0")[:-1])
    manual = (ROOT / "docs/settings.md").read_text()
    assert seen["GUARDED_RUN_ATTEMPT"] == "1"
    assert [name for name in seen if seen[name] != work.env.get(name) and f"`{name}`" not in manual] == []


def test_signal_state_and_descriptors_are_inherited(work):
    script = (
        'trap "" HUP; exec 7< <(echo seven); "$@" sh -c "grep -E \'Sig(Blk|Ign)\' /proc/self/status; cat <&7"'
    )
    assert (
        work.call(["bash", "-c", script, "-", *work.argv([])]).stdout
        == work.call(["bash", "-c", script]).stdout
    )


def test_an_argument_that_is_not_utf8(work):
    assert work.guard(["printf", "%s", "\udcff"], text=False).stdout == b"\xff"
    assert work.summary["outcome"] == "succeeded"


def test_a_blocked_stdout_holds_up_nothing_and_loses_nothing(work):
    guard = work.start(["sh", "-c", "seq 3000000; touch done"], stdout=subprocess.PIPE)
    wait_for(lambda: (work.path / "done").exists() and work.summary["outcome"] == "succeeded")
    assert guard.communicate()[0] == subprocess.check_output(["seq", "3000000"])


def test_a_closed_or_full_stdout_does_not_end_the_job(work):
    guard = work.start(["seq", "1000000"], stdout=subprocess.PIPE)
    guard.stdout.close()
    assert guard.wait() == 0
    with open("/dev/full", "wb") as full:
        assert work.start(["seq", "1000000"], stdout=full).wait() == 0
    assert work.call(["sh", "-c", '"$@" >&- 2>&- <&-', "-", *work.argv(["seq", "10"])]).returncode == 0


def test_records_that_cannot_be_written_do_not_end_the_job(work):
    done = work.guard(
        ["seq", "100000"], preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (10, 10))
    )
    assert (done.returncode, len(done.stdout.split())) == (0, 100000)
    assert "the records could not be written" in done.stderr


@pytest.mark.parametrize(
    "broken",
    [
        "judging.account.Account.feed",
        "judging.account.Account.diagnose",
        "judging.stalls.StallJudge.judge",
        "records.markdown.render",
        "supervisor.relaunch.Relauncher.launch",
        "supervisor.timekeeper.Timekeeper.due_stop",
    ],
)
def test_a_bug_in_the_monitor_does_not_end_the_job(work, broken):
    buggy = python(
        "import sys, unittest.mock as m; from guarded_run.cli.main import main\n"
        f"m.patch('guarded_run.{broken}', side_effect=ZeroDivisionError).start(); sys.exit(main())"
    )
    job = [sys.executable, TRAIN, "--no-torch", "--out", "out", "--steps", "20"]
    done = work.call([*buggy, *work.argv(job)[1:]])
    assert done.returncode == 0
    assert "step 20/20" in done.stdout
    assert "ZeroDivisionError" in done.stderr


def test_a_background_copy_is_left_to_finish(work):
    copy = (
        "import time; f = open('copy', 'wb', 0)\nfor _ in range(30): f.write(bytes(100000)); time.sleep(.1)"
    )
    assert work.guard(["sh", "-c", '"$@" & sleep 0.5', "-", *python(copy)]).returncode == 0
    assert (work.path / "copy").stat().st_size == 3_000_000


def test_usr1_reaches_a_job_that_catches_it(work):
    guard = work.start(["sh", "-c", "trap 'exit 0' USR1; touch ready; while :; do sleep 0.1; done"])
    wait_for((work.path / "ready").exists)
    guard.send_signal(signal.SIGUSR1)
    assert guard.wait(60) == 0


def test_the_default_folder_is_private_and_ignored_by_git(work):
    work.call([GUARD, "--", "true"])
    (folder,) = (work.path / "guarded-runs").iterdir()
    assert os.stat(folder).st_mode & 0o777 == 0o700
    assert (folder / ".gitignore").read_text() == "*\n"
    assert json.loads((folder / "events.jsonl").read_text().splitlines()[-1])["event"] == "finished"
