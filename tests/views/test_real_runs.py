"""The views, on run folders that a real guard writes."""

import json
import re
import signal
import subprocess
import sys

from prometheus_client.parser import text_string_to_metric_families

from tests.local_server import local_server
from tests.support import GUARD, TRAIN, python, wait_for

TOKEN = "hf_" + "Zq7" * 12
PASSWORD = "plain-as-porridge"
HOSTILE_JOB = rf"""
import sys
text = "<script>document.title='taken'</script> \x1b[31m\x1b]0;taken\x07\x9b2J {TOKEN} " + sys.argv[2]
print("step 1/9 loss 2.0\nstep 2/9 loss 1.0\nstep 3/9 loss 0.5\n" + text, flush=True)
raise RuntimeError(text)
"""


def view(work, *words):
    done = work.call([GUARD, *map(str, words)])
    assert done.returncode == 0, done.stderr
    return done.stdout


def state(work):
    done = work.call([GUARD, "status", work.run_dir, "--json"])
    return json.loads(done.stdout) if done.returncode == 0 else {}


def run_hostile_job(work, *options):
    (work.path / "job.py").write_text(HOSTILE_JOB)
    work.env["no_proxy"] = "127.0.0.1"
    return work.guard([sys.executable, "job.py", "--api-key", PASSWORD], *options)


def test_scripts_escapes_and_tokens_are_inert_and_redacted_everywhere(work):
    with local_server() as (server, received):
        address = f"json://me:address-secret@{server}/?format=html"
        options = "--notify", address, "--notify-command", "cat >> hooked", "--prometheus-file", "run.prom"
        assert run_hostile_job(work, *options).returncode == 1
    hooked = (work.path / "hooked").read_text()
    assert [json.loads(line)["kind"] for line in hooked.splitlines()] == ["restart", "gave-up"]
    assert [message["type"] for message in received] == ["warning", "failure"]

    markup = {"report": view(work, "report", "-o", "-"), "service": json.dumps(received)}
    plain = {
        "list": view(work, "status"),
        "detail": view(work, "status", "run"),
        "json": view(work, "status", "run", "--json"),
        "logs": view(work, "logs"),
        "hook": hooked,
    }
    for name, text in (markup | plain).items():
        assert "[redacted]" in text, name
        assert not re.search(rf"Zq7|{PASSWORD}|address-secret|[\x1b\x07\x9b]|\\u00(1b|07|9b)", text), name
    for name, text in markup.items():
        assert "&lt;script&gt;" in text and "<script" not in text, name
    assert not any(b"address-secret" in path.read_bytes() for path in work.run_dir.rglob("*.*"))
    metrics = {
        f.name: f.samples for f in text_string_to_metric_families((work.path / "run.prom").read_text())
    }
    assert metrics["guarded_run_attempts"][0].value == 2


def test_a_bad_address_stops_the_guard_before_the_job(work):
    done = work.guard(["touch", "ran"], "--notify", "nosuch://address-secret")
    assert (done.returncode, done.stderr.count("\n")) == (125, 1)
    assert "address-secret" not in done.stderr
    assert not (work.path / "ran").exists()


def test_a_service_and_a_hook_that_hang_do_not_hold_up_the_restart(work):
    job = [sys.executable, TRAIN, "--no-torch", "--out", "out", "--fault", "exception@8", "--steps", "10000"]
    work.env["no_proxy"] = "127.0.0.1"
    with local_server(hangs=True) as (server, received):
        options = "--notify", f"json://{server}/?rto=600", "--notify-command", "touch hooked; sleep 600"
        with (work.path / "said").open("w") as said:
            work.start(job, *options, stdout=subprocess.DEVNULL, stderr=said)
        wait_for(lambda: received and (work.path / "hooked").exists())
        wait_for(lambda: json.loads((work.path / "out/checkpoint.json").read_text())["step"] > 10)
        assert "not delivered" not in (work.path / "said").read_text()


def test_a_live_run_has_a_status_and_stacks_and_is_lost_with_its_guard(work):
    job = [sys.executable, TRAIN, "--no-torch", "--out", "out", "--fault", "lock@8"]
    guard = work.start(job, stdout=subprocess.DEVNULL)
    wait_for(lambda: state(work).get("step") and (work.path / "out/struck-lock@8").exists())
    assert state(work)["state"] == "running"
    assert "strike" in view(work, "stacks")
    guard.send_signal(signal.SIGKILL)
    guard.wait()
    assert state(work)["state"] == "lost"
    assert "The guard is gone" in view(work, "status")


def test_logs_follow_a_run_through_its_restart(work):
    job = """if True:
        import os, time
        attempt = os.environ["GUARDED_RUN_ATTEMPT"]
        print(f"step 1/9\\nstep 2/9\\nstep 3/9\\n[rank1]: attempt {attempt}", flush=True)
        while not os.path.exists("go"):
            time.sleep(0.05)
        assert attempt == "2"
    """
    guard = work.start(python(job), stdout=subprocess.DEVNULL)
    wait_for(lambda: state(work))
    argv = [GUARD, "logs", work.run_dir, "-f", "--rank", "1"]
    with subprocess.Popen(argv, env=work.env, stdout=subprocess.PIPE, text=True) as follower:
        assert follower.stdout.readline().endswith("attempt 1\n")
        (work.path / "go").touch()
        assert follower.stdout.read().endswith("attempt 2\n")
    assert (guard.wait(), follower.returncode) == (0, 0)
