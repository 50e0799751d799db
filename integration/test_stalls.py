"""Real jobs that hang, or only seem to, under the real guard."""

import http.server
import json
import os
import subprocess
import sys
import threading
import time

import pytest

from integration.jobs.pauses import HEALTHY
from tests.support import GUARD, ROOT, python, wait_for

JOBS = ROOT / "integration" / "jobs"
PAUSES = JOBS / "pauses.py"
IMPATIENT = ("--idle-limit", "2s")
NO_RESTART = ("--max-restarts", "0")


def torchrun(*arguments, job=PAUSES):
    return ["torchrun", "--standalone", "--nproc-per-node=2", job, *arguments]


def mpirun(*arguments, ranks=2, program=(sys.executable, PAUSES)):
    # Waiting ranks spin. Keep them from starving the other tests.
    return [
        "mpirun",
        "--oversubscribe",
        "--bind-to",
        "none",
        "-n",
        ranks,
        *program,
        "--backend=mpi",
        *arguments,
    ]


def alone(*arguments):
    return [sys.executable, PAUSES, "--backend=none", "--ranks=0", *arguments]


def events(work, name):
    rows = map(json.loads, (work.run_dir / "events.jsonl").read_text().splitlines())
    return [row for row in rows if row["event"] == name]


def kills(work):
    return [row["verdict"] for row in events(work, "verdict") if row["verdict"]["action"] == "kill"]


def assert_ended(work, state, rank, where=""):
    """Also that the record is enough to reach the same verdict again."""
    first = work.summary["attempts"][0]
    assert [(kill["state"], kill["rank"]) for kill in kills(work)] == [(state, rank)]
    assert first["rank"] == rank
    if rank is not None:
        assert first["host"] == os.uname().nodename
        (own,) = (group for group in first["stacks"] if rank in group["ranks"])
        assert where in own["headline"]
    replayed = json.loads(work.call([GUARD, "replay", work.run_dir, "--json"]).stdout)["verdicts"]
    assert [(each["state"], each["rank"]) for each in replayed if each["action"] == "kill"] == [(state, rank)]
    assert not work.processes()


def assert_left_alone(work, done):
    assert (done.returncode, work.causes, kills(work)) == (0, ["none"], []), done.stderr


@pytest.fixture
def slow_server():
    class Trickle(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            pieces = 2 * int(self.path[1:])
            self.send_response(200)
            self.send_header("Content-Length", str(100 * pieces))
            self.end_headers()
            for _ in range(pieces):
                self.wfile.write(bytes(100))
                time.sleep(0.5)

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Trickle) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"--url=http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_lingering_exception_is_ended_and_the_job_recovers(work):
    assert work.guard(torchrun("linger")).returncode == 0
    assert_ended(work, "broken", 1, "exiting")
    assert work.causes == ["user-error", "none"]


@pytest.mark.parametrize(
    ("scene", "state", "where"),
    [
        ("stop", "broken", "stopped at stop (pauses.py:"),
        ("lock-with-chatter", "idle", "waiting for a lock at lock (pauses.py:"),
        ("loader", "idle", "waiting for a pipe or queue at loader (pauses.py:"),
    ],
)
def test_the_rank_that_holds_up_ddp_is_named(work, scene, state, where):
    assert work.guard(torchrun(scene), *IMPATIENT, *NO_RESTART).returncode == 124
    assert_ended(work, state, 1, where)
    assert work.causes == ["stall"]
    assert where.rpartition(" at ")[2] in (work.run_dir / "summary.md").read_text()


def test_of_two_mismatched_ranks_neither_is_blamed(work):
    assert work.guard(torchrun("mismatch"), *NO_RESTART).returncode == 124
    assert_ended(work, "deadlocked", None)
    assert "not known" in kills(work)[0]["reason"]


def test_ranks_of_mp_spawn_are_found_and_numbered(work):
    work.guard([sys.executable, PAUSES, "--spawn=2", "linger"], *NO_RESTART)
    assert_ended(work, "broken", 1)


@pytest.mark.parametrize(
    ("scene", "where"),
    [
        ("polled-queue", "waiting for a lock at polled_queue"),
        ("semaphore", "waiting for a lock at semaphore"),
        ("file-lock", "waiting for a lock at file_lock"),
        ("pipe", "waiting for a pipe or queue at pipe"),
        ("future", "waiting for a lock at future"),
        ("spin", "spinning in a loop that only waits at spin"),
        ("polled-file", "at polled_file"),
        ("silent-server", "waiting for a socket at silent_server"),
        ("sleep", "sleeping at sleep"),
    ],
)
def test_a_plain_script_that_waits_is_ended(work, scene, where):
    assert work.guard(alone(scene), *IMPATIENT).returncode == 0
    assert_ended(work, "idle", 0, where)
    assert work.causes == ["stall", "none"]


def test_a_rank_is_found_inside_shell_wrappers(work):
    wrapped = ["bash", "-c", 'timeout 1h "$@" | cat; echo done', "-", sys.executable, PAUSES]
    work.guard(mpirun("lock", program=wrapped), *IMPATIENT, *NO_RESTART)
    assert_ended(work, "idle", 1, "waiting for a lock at lock")


def test_ranks_that_raise_and_hang_in_mpi_finalize_are_ended(work):
    work.guard(mpirun("raise", "--at=1", "--ranks", "1", "2", "3", ranks=4))
    assert [kill["state"] for kill in kills(work)] == ["broken"]
    assert work.causes == ["user-error"]
    assert not work.processes()


def test_a_rank_that_leaves_early_is_named(work):
    work.guard(mpirun("leave"), *NO_RESTART)
    assert_ended(work, "deadlocked", 1, "exiting")


def test_work_is_never_ended(work, slow_server):
    """One run for each, or the limits that an earlier scene taught would cover for a later one."""

    def play(scene):
        folder = work.path / scene
        folder.mkdir()
        command = alone(scene, "--seconds=6", slow_server)
        return subprocess.Popen(
            [GUARD, *IMPATIENT, *NO_RESTART, "--", *map(str, command)], cwd=folder, env=work.env
        )

    scenes = sorted(HEALTHY)
    for batch in (scenes[::2], scenes[1::2]):
        guards = {scene: play(scene) for scene in batch}
        assert {scene: guard.wait() for scene, guard in guards.items()} == dict.fromkeys(batch, 0)


def test_ranks_wait_in_ddp_for_one_that_evaluates_and_then_finishes_alone(work):
    job = torchrun("caught-error", "--ranks=0", "--seconds=8", "--finish-alone")
    assert_left_alone(work, work.guard(job, *IMPATIENT))


def test_steps_that_are_slower_than_the_idle_limit_are_learned(work):
    assert_left_alone(work, work.guard(alone("--at=5", "--step-time=3"), *IMPATIENT))
    looked_in = {row["signs"].get("advanced_at") for row in events(work, "look") if row.get("sample")}
    assert len(looked_in) <= 3


@pytest.mark.parametrize(
    "command", [["sleep", "8"], python("import time; time.sleep(8)"), alone("--quiet", "--step-time=1")]
)
def test_silence_is_no_stall(work, command):
    done = work.guard(command, *IMPATIENT)
    assert_left_alone(work, done)
    assert "idle" not in done.stderr


@pytest.mark.parametrize("with_guard", [False, True])
def test_a_suspended_job_is_not_stalled(work, with_guard):
    guard = work.start(mpirun("--at=30"), *IMPATIENT, stdout=subprocess.PIPE)
    for _ in range(5):
        guard.stdout.readline()
    ranks_and_mpirun = [each for each in work.processes() if each.name() == "mpirun"]
    ranks_and_mpirun += ranks_and_mpirun[0].children()
    suspended = work.processes() if with_guard else ranks_and_mpirun
    for process in suspended:
        process.suspend()
    time.sleep(6)
    for process in suspended:
        process.resume()
    guard.communicate()
    assert (guard.returncode, work.causes) == (0, ["none"])


@pytest.mark.parametrize(
    "upload",
    [
        "threading.Thread(target=time.sleep, args=(6,)).start()",
        "concurrent.futures.ThreadPoolExecutor().submit(time.sleep, 6)",
        "atexit.register(time.sleep, 6)",
    ],
)
def test_a_slow_exit_after_a_caught_error_is_no_crash(work, upload):
    code = f"""if True:
        import atexit, concurrent.futures, threading, time, traceback
        for step in range(1, 6):
            print(f"step {{step}}/9 loss 1.0")
        try:
            1 / 0
        except ZeroDivisionError:
            traceback.print_exc()
        {upload}
    """
    assert_left_alone(work, work.guard(python(code), *IMPATIENT))


def test_a_prompt_waits_for_its_user(work):
    code = "for step in range(1, 6):\n print(f'step {step}/5 loss 1.0')\n if step == 3: breakpoint()"
    guard = work.start(python(code), *IMPATIENT, stdin=subprocess.PIPE)
    wait_for(lambda: (work.run_dir / "summary.json").exists())
    time.sleep(6)
    guard.communicate(b"continue\n")
    assert (guard.returncode, work.causes) == (0, ["none"])


def test_a_save_on_term_is_waited_for_and_a_deaf_rank_is_not(work):
    code = """if True:
        import os, signal, threading, time
        def save(*_):
            with open("model.pt", "wb", buffering=0) as file:
                for _ in range(10):
                    file.write(bytes(1000))
                    time.sleep(0.3)
            os._exit(0)
        first = os.environ["OMPI_COMM_WORLD_RANK"] == "0"
        signal.signal(signal.SIGTERM, save if first else signal.SIG_IGN)
        for step in range(1, 6):
            print(f"step {step}/9 loss 1.0")
        threading.Event().wait()
    """
    work.guard(["mpirun", "--oversubscribe", "-n", 2, *python(code)], *IMPATIENT, *NO_RESTART)
    assert work.causes == ["stall"]
    assert (work.path / "model.pt").stat().st_size == 10_000
    assert not work.processes()


@pytest.mark.parametrize("framework", ["huggingface", "lightning"])
def test_frameworks_evaluate_and_save_in_peace(work, framework):
    done = work.guard([sys.executable, JOBS / "evaluating.py", framework], *IMPATIENT)
    assert_left_alone(work, done)
    assert work.summary["attempts"][0]["last_step"] == 24
    assert list((work.path / "out").glob("**/checkpoint*"))
    assert "\x1b[?25l" not in done.stdout  # Lightning's bar was not made to draw


@pytest.mark.long
@pytest.mark.parametrize("framework", ["huggingface", "lightning"])
def test_frameworks_on_two_ranks(work, framework):
    assert_left_alone(work, work.guard(torchrun(framework, job=JOBS / "evaluating.py"), *IMPATIENT))
    assert work.summary["attempts"][0]["last_step"] == 24


@pytest.mark.long
@pytest.mark.parametrize("scene", sorted(HEALTHY))
def test_a_minute_of_work_on_one_rank(work, slow_server, scene):
    job = torchrun(scene, "--ranks=0", "--seconds=60", slow_server)
    assert_left_alone(work, work.guard(job, *IMPATIENT))


@pytest.mark.long
@pytest.mark.parametrize("scene", ["lock", "lock-with-chatter", "loader"])
def test_default_limits_end_a_deadlock(work, scene):
    assert work.guard(torchrun(scene)).returncode == 0
    assert_ended(work, "idle", 1)


@pytest.mark.long
def test_default_limits_spare_a_sleep_of_five_minutes(work):
    assert_left_alone(work, work.guard(torchrun("sleep", "--seconds=300"), timeout=500))


@pytest.mark.long
@pytest.mark.timeout(900)
@pytest.mark.parametrize(("scene", "state", "rank"), [("mismatch", "deadlocked", None), ("lock", "idle", 1)])
def test_a_hang_before_the_first_step(work, scene, state, rank):
    assert work.guard(torchrun(scene, "--at=1"), *IMPATIENT, timeout=800).returncode == 0
    assert_ended(work, state, rank)
