"""Where an entry's jobs stand, by what the scheduler lists."""

from collections import defaultdict
from collections.abc import Iterable

from guarded_run.daemon.registry import Entry, Ticket
from guarded_run.schedulers import mailbox
from guarded_run.schedulers.queue import Job

GONE = "no longer known to the scheduler"
TOO_OLD = 86400.0  # by then the user of a job that ended has surely seen to it


class Listing:
    def __init__(self, jobs: Iterable[Job]) -> None:
        self._jobs: dict[str, dict[str, Job]] = defaultdict(dict)
        self.add(jobs)

    def add(self, jobs: Iterable[Job]) -> None:
        for job in jobs:
            for key in filter(None, (job.batch, job.token)):
                self._jobs[key].setdefault(job.id, job)

    def of(self, *keys: str) -> list[Job]:
        return [job for key in keys for job in self._jobs.get(key, {}).values()]


class Standing:
    def __init__(self, entry: Entry, listing: Listing) -> None:
        jobs = [
            (ticket, job)
            for ticket in entry.current_tickets()
            for task, job in _newest_jobs(entry, ticket, listing).items()
            if entry.ticket_for(task) is ticket
        ]
        self.new_ends = [(ticket, job) for ticket, job in jobs if job.ended and not _is_settled(ticket, job)]
        self.unsent = [ticket for ticket in entry.tickets if ticket.order]
        is_queued = any(job.lingers or not job.ended for _, job in jobs)
        self.is_over = not (is_queued or self.new_ends or self.unsent)
        self.needs_attention = self.is_over or bool(self.new_ends or self.unsent)


def end_of(job: Job) -> str:
    return f"{job.id}#{job.episode}"


def _is_settled(ticket: Ticket, job: Job) -> bool:
    return job.task in ticket.settled and (job.state == GONE or ticket.settled[job.task] == end_of(job))


def _newest_jobs(entry: Entry, ticket: Ticket, listing: Listing) -> dict[str, Job]:
    """By task. For one that has left the scheduler's lists, a record is made up."""
    if not ticket.batches:
        return {}
    listed = sorted(listing.of(ticket.token, *ticket.batches), key=lambda job: job.order)
    newest = ticket.ends | {job.task: job for job in listed}
    tasks = {ticket.task}
    if ticket is entry.tickets[0] and "" not in newest:  # it may be an array
        tasks = mailbox.announced_tasks(entry.mailbox) or (set() if newest else tasks)
    batch = ticket.batches[-1]
    gone = {task: Job(id=batch, batch=batch, task=task, ended=True, state=GONE) for task in tasks - {*newest}}
    return newest | gone
