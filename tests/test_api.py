import subprocess
from datetime import timedelta

import anyio
import pytest

import guarded_run
from tests.support import python, wait_for


def options(work):
    return {"run_dir": work.run_dir, "env": work.env, "cwd": work.path}


def test_run_returns_the_summary_of_a_failure(work):
    summary = guarded_run.run(
        python("import no_such_module"), stall_timeout=timedelta(hours=1), **options(work)
    )
    assert (summary.outcome, summary.exit_code, summary.cause) == ("failed", 1, "environment")


def test_bad_input_raises(work):
    with pytest.raises(guarded_run.UsageError, match="did you mean max_restarts"):
        guarded_run.run(["true"], max_restart=1, **options(work))
    with pytest.raises(guarded_run.UsageError, match="list of words"):
        guarded_run.run("echo hello")


def test_the_async_twin_runs_and_cancels(work):
    async def main():
        assert (await guarded_run.run_async(["true"], **options(work))).outcome == "succeeded"
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(
                lambda: guarded_run.run_async(["sh", "-c", "touch ready; sleep 600"], **options(work))
            )
            await anyio.to_thread.run_sync(wait_for, (work.path / "ready").exists)
            tasks.cancel_scope.cancel()

    anyio.run(main)
    assert (work.summary["outcome"], work.processes()) == ("cancelled", [])


def test_the_job_ends_with_the_caller(work):
    code = "import guarded_run; guarded_run.run(['sh', '-c', 'touch ready; sleep 600'], run_dir='run')"
    caller = subprocess.Popen(python(code), cwd=work.path, env=work.env)
    wait_for((work.path / "ready").exists)
    caller.kill()
    caller.wait()
    wait_for(lambda: not work.processes())
    assert work.summary["outcome"] == "cancelled"
