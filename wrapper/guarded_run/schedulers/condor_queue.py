"""HTCondor from outside a job. It reruns a lost job by itself, so what is left to do is to release a hold."""

import os
import re
from collections.abc import Collection, Mapping, Sequence

from guarded_run.schedulers.calls import call
from guarded_run.schedulers.condor_ads import COMPLETED, HELD, REMOVED, Ad, more_memory
from guarded_run.schedulers.condor_submit import RELEASE_ATTRIBUTE, first_order
from guarded_run.schedulers.mailbox import CONDOR_ATTRIBUTE
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.queue import Job, Order, Queue, Sequel, Submission

_TOKEN_ATTRIBUTE = "GuardedRunTicket"
_ATTRIBUTES = (
    "ClusterId,ProcId,JobStatus,EnteredCurrentStatus,HoldReasonCode,HoldReasonSubCode,"
    f"RequestMemory,MemoryProvisioned,{_TOKEN_ATTRIBUTE},{RELEASE_ATTRIBUTE}"
)


class CondorQueue(Queue):
    name = "htcondor"
    program = "condor_submit"
    site_variables = ("CONDOR_CONFIG", "_CONDOR_SCHEDD_HOST", "_condor_SCHEDD_HOST")

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def cluster(self) -> str:
        return self.name

    def place(self) -> str:
        """Each access point has a queue of its own."""
        host = call(["condor_config_val", "SCHEDD_HOST"], env=self._environ, ok=(0, 1)).strip()
        return host if re.fullmatch(r"[\w.@-]+", host) else os.uname().nodename

    def first(self, submission: Submission, token: str, bad_nodes: Sequence[str]) -> Order:
        for option in submission.options:
            if re.fullmatch("-+(n|na|nam|name|r|remote|pool|spool|i|interactive|dry-run|dump)", option):
                raise SchedulerError(f"a job that is submitted with {option} cannot be looked after")
        return first_order(submission, bad_nodes)

    def again(self, submission: Submission, sequel: Sequel) -> Order:
        """One edit, which the job's `periodic_release` answers. Unlike a new job, it keeps its checkpoint."""
        job = sequel.after
        if not job.lingers:
            raise SchedulerError("the job has left HTCondor's queue, and its sandbox with it")
        edits: list[str] = []
        changed: tuple[str, ...] = ()
        if sequel.changes.more_memory:
            present = int(job.details["memory"])
            wanted = more_memory(present, sequel.node_memory)
            edits += ["RequestMemory", str(wanted)]
            changed = f"- request_memory = {present}", f"+ request_memory = {wanted}"
        edits += [RELEASE_ATTRIBUTE, job.episode, _TOKEN_ATTRIBUTE, f'"{sequel.token}"']
        return Order(argv=("condor_qedit", job.id, *edits), batch=job.batch, changed=changed)

    def batch_in(self, answer: str) -> str | None:
        match = re.search(r"^([0-9]+)\.[0-9]+ - [0-9.]+$", answer, re.MULTILINE)
        return match[1] if match else None

    def jobs(self, batches: Collection[str]) -> list[Job]:
        return self._list("condor_q", "-allusers", "-constraint", f"{CONDOR_ATTRIBUTE} isnt undefined")

    def search(self, missing: Collection[str]) -> list[Job]:
        if not missing:
            return []
        wanted = f"member(ClusterId, {{{','.join(missing)}}})"
        # The history is read backwards, and can be very long.
        return self._list("condor_history", "-constraint", wanted, "-scanlimit", "100000")

    def _list(self, *argv: str) -> list[Job]:
        text = call([*argv, "-long", "-attributes", _ATTRIBUTES], env=self._environ, timeout=120)
        return [_job(Ad(block)) for block in text.split("\n\n") if "ClusterId" in block]


def _job(ad: Ad) -> Job:
    status, since = ad.number("JobStatus"), ad.number("EnteredCurrentStatus")
    # Any other hold is for the user to lift.
    stuck = status == HELD and ad.cause is not None and ad.number(RELEASE_ATTRIBUTE) != since
    return Job(
        id=f"{ad.number('ClusterId')}.{ad.number('ProcId')}",
        batch=str(ad.number("ClusterId")),
        task=str(ad.number("ProcId")),
        token=ad.text(_TOKEN_ATTRIBUTE),
        ended=stuck or status in (REMOVED, COMPLETED),
        lingers=stuck,
        episode=str(since),
        state={HELD: "held", REMOVED: "removed", COMPLETED: "completed"}.get(status or 0, "queued"),
        cause=ad.cause,
        details={"memory": str(max(ad.number("MemoryProvisioned") or 0, ad.number("RequestMemory") or 0))},
    )
