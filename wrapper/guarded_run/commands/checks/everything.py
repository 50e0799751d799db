"""Runs every check on a command or a script that has been read."""

from collections.abc import Iterator

from guarded_run.commands.checks.findings import Finding, Machine, finding
from guarded_run.commands.checks.ranks import check_ranks
from guarded_run.commands.checks.syntax import check_line_breaks, check_pipe, check_secrets, check_tee
from guarded_run.commands.checks.variables import check_exports, check_variables
from guarded_run.commands.command import Job, Reading
from guarded_run.commands.layout import job_ranks, node_rank
from guarded_run.commands.ports import rendezvous_port

_LITTLE_DISK = 2 << 30
_LITTLE_SHARED_MEMORY = 256 << 20
_MOST_JOBS = 200
_OUTPUTS = ("output-dir", "out-dir", "save", "save-dir", "checkpoint-dir", "trainer.default-local-dir")


def check(reading: Reading, machine: Machine) -> list[Finding]:
    """Errors first. One mistake is reported once, however many commands it touches."""
    found = [*check_exports(reading), *check_line_breaks(reading.jobs)]
    for job in reading.jobs:
        found += check_tee(job, "error" if reading.understood else "warning")
    # An unknown program is checked too, unless it only stands beside one that is known.
    training = [job for job in reading.jobs if job.weight][:_MOST_JOBS]
    for job in training or reading.jobs[-1:]:
        found += [*check_ranks(job, machine), *check_variables(job, reading), *check_secrets(job, machine)]
        found += check_pipe(job)
        if not machine.submitted:
            found += [*_check_port(job, machine), *_check_space(job, machine)]
    first = {(one.severity, one.message): one for one in reversed(found)}
    return sorted(first.values(), key=lambda one: (one.severity, one.file or "", one.line or 0, one.message))


def _check_port(job: Job, machine: Machine) -> Iterator[Finding]:
    port, launcher = rendezvous_port(job), job.launcher
    if port is None or port.number is None or not machine.is_port_taken(port.number):
        return
    nodes = job_ranks(job, machine.files).nodes
    # On several nodes, the port may be the job's own, opened by the node that came first.
    is_first = nodes == 1 or (launcher is not None and node_rank(job, launcher) == 0)
    if job.wrapper("srun") or not (is_first or (launcher is None and "RANK" not in job.context.variables)):
        return
    if port.given:
        message = (
            f"port {port.number} is taken on this machine; choose another for {port.option or 'MASTER_PORT'}"
        )
        is_sure = machine.runs_here and port.call is not None and port.call.name != "accelerate"
        yield finding("error" if is_sure else "warning", "port", message, job.start)
    else:
        message = f"port {port.number}, the launcher's usual one, is taken on this machine; set {port.option}"
        yield finding("warning", "port", message, job.start)


def _check_space(job: Job, machine: Machine) -> Iterator[Finding]:
    folder = job.path(job.program.value(*_OUTPUTS) or ".")
    free = machine.free_bytes(folder) if folder else None
    if free is not None and free < _LITTLE_DISK:
        yield finding("warning", "disk", f"little disk space: {free >> 20} MiB are free in {folder}")
    free = machine.free_bytes("/dev/shm")
    if free is not None and free < _LITTLE_SHARED_MEMORY:
        message = (
            f"little shared memory: {free >> 20} MiB are free in /dev/shm, for loader workers and NCCL; "
            "in Docker, raise --shm-size"
        )
        yield finding("warning", "shared-memory", message)
