"""The user's --cleanup command."""

import anyio

from guarded_run.process.job import Job, original_environment
from guarded_run.supervisor.run import Run

_LAST_WORDS = 3.0  # seconds kept for the summary and the requeue
_AFTER_A_SIGNAL = 30.0


async def clean_up(run: Run) -> None:
    if not run.settings.cleanup or run.cleaned_up:
        return
    run.cleaned_up = True
    summary = run.recorder.summary
    variables = {"GUARDED_RUN_DIR": summary.run_dir, "GUARDED_RUN_OUTCOME": summary.outcome}
    job = Job(["/bin/sh", "-c", run.settings.cleanup], original_environment() | variables, run.console)
    job.relay.discard()
    limit = float("inf")
    if run.deadline.is_enforced_by_scheduler:
        limit = max(run.deadline.left() - _LAST_WORDS, _LAST_WORDS)

    async def obey_signals() -> None:
        await run.interruptions.must_stop.wait()
        with anyio.move_on_after(_AFTER_A_SIGNAL):
            await run.interruptions.must_hurry.wait()
        tasks.cancel_scope.cancel()

    try:
        async with anyio.create_task_group() as tasks:
            tasks.start_soon(job.watch)
            tasks.start_soon(obey_signals)
            with anyio.move_on_after(limit):
                await job.exited.wait()
            tasks.cancel_scope.cancel()
    finally:
        job.close()
        job.relay.finish()
    run.recorder.log("cleanup", exit_code=job.exit_code)
    if job.exit_code != 0:
        ended = "was cut short" if job.exit_code is None else f"exited {job.exit_code}"
        run.announcer.note(f"the clean-up command {ended}")
