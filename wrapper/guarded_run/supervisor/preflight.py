"""Connects the checks to this machine."""

from collections.abc import Callable

from msgspec.structs import replace

from guarded_run.commands.checks.everything import check
from guarded_run.commands.checks.findings import Finding, Machine
from guarded_run.commands.command import Reading
from guarded_run.probing import machine
from guarded_run.records.redaction import Redactor
from guarded_run.supervisor.saved_work import SavedWork


def this_machine(gpus: Callable[[], int | None] = lambda: None) -> Machine:
    return Machine(
        files=machine.FILES,
        gpus=gpus,
        is_port_taken=machine.is_port_taken,
        free_bytes=machine.free_bytes,
        masked=Redactor().command,
    )


def check_earlier_checkpoints(saved: SavedWork | None) -> list[Finding]:
    if saved is None or saved.trainer.profile.run_folders or saved.starts_from_earlier():
        return []
    earlier = saved.earlier()
    if earlier is None:
        return []
    message = (
        f"{saved.output} holds {earlier.name} from an earlier run; this command does not resume from it, "
        "and may overwrite it"
    )
    return [Finding("warning", message, "earlier-checkpoint")]


def launch_warnings(reading: Reading, saved: SavedWork | None) -> list[str]:
    """Without asking the GPU driver, which can take seconds."""
    here = this_machine()
    if not any(job.launchers for job in reading.jobs):
        here = replace(here, free_bytes=lambda path: None)  # a plain script may need no room at all
    findings = check(reading, here) + check_earlier_checkpoints(saved)
    return [one.where + one.message for one in findings]
