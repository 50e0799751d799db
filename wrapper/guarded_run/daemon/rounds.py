"""One look at every registered job. While all is well that is one query, and no run folder is opened."""

import time
from collections import defaultdict
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from guarded_run.daemon.receipts import Receipt, Receipts
from guarded_run.daemon.registry import Entry, Registry, Ticket
from guarded_run.daemon.sites import Site
from guarded_run.daemon.standing import GONE, TOO_OLD, Listing, Standing, end_of
from guarded_run.durations import format_duration
from guarded_run.records.redaction import Redactor
from guarded_run.schedulers import mailbox
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.queue import Job, Queue, Submission

MOST_TRIES = 10

_LATE_ARRIVAL = 10.0  # a request whose sender was killed may still be on its way
_AFTER_REFUSAL = 60.0  # doubles; a controller that timed out may yet carry the request out


class Round:
    """`say` takes redacted text. `beat` is called now and then, to show that the round is alive."""

    def __init__(self, registry: Registry, say: Callable[[str], None], beat: Callable[[], None]) -> None:
        self._registry, self._say, self._beat = registry, say, beat
        self._entries: list[Entry] = []
        self._asked_at = 0.0
        self.again_in = float("inf")  # seconds until something that waits can go on
        self.watched = 0
        self.troubles = 0

    def run(self) -> None:
        # Read before the queries, so that a job which they do not show cannot be a newer one.
        self._entries = self._registry.entries(self._complain)
        self.watched = len(self._entries)
        by_site = defaultdict(list)
        for entry in self._entries:
            by_site[entry.site].append(entry)
        for site, entries in by_site.items():
            try:
                self._visit(site, entries)
            except SchedulerError as error:
                self._complain(f"{site.scheduler} at {site.place} cannot be asked: {error}")

    def _visit(self, site: Site, entries: Sequence[Entry]) -> None:
        queue, self._asked_at = site.queue(), time.time()
        batches = {
            batch for entry in entries for ticket in entry.current_tickets() for batch in ticket.batches
        }
        listing = Listing(queue.jobs(sorted(batches)))
        doubtful = [entry for entry in entries if Standing(entry, listing).needs_attention]
        if not doubtful or queue.place() != site.place:
            return
        self._beat()
        missing = {
            job.batch
            for entry in doubtful
            for _, job in Standing(entry, listing).new_ends
            if job.state == GONE
        }
        listing.add(queue.search(sorted(missing)))
        for entry in doubtful:
            self._beat()
            try:
                self._attend(entry, queue, listing)
            except (OSError, ValueError, SchedulerError) as error:
                self._complain(f"{self._registry.folder(entry.name)} is left for the next round: {error}")

    def _attend(self, entry: Entry, queue: Queue, listing: Listing) -> None:
        for ticket in entry.current_tickets():  # a PBS job's successor, or a job whose receipt was lost
            found = sorted(listing.of(ticket.token), key=lambda job: job.order)
            if new := [
                batch for batch in dict.fromkeys(job.batch for job in found) if batch not in ticket.batches
            ]:
                ticket.batches, ticket.order = [*ticket.batches, *new], None
                self._registry.save(entry)
        for ticket, job in Standing(entry, listing).new_ends:
            self._settle(entry, ticket, job, queue)
        standing = Standing(entry, listing)
        for ticket in standing.unsent:
            self._send(entry, ticket, queue)
        if standing.is_over:
            self._registry.remove(entry.name, entry.mailbox)
            self.watched -= 1

    def _settle(self, entry: Entry, ticket: Ticket, job: Job, queue: Queue) -> None:
        from guarded_run.daemon.settling import Case, Ruling, settle

        if ticket.ends.get(job.task) != job:
            ticket.ends[job.task] = job
            self._registry.save(entry)
        announcement = mailbox.collect(entry.mailbox, job.task)
        token = f"{entry.name}.{len(entry.tickets)}"
        ruling = Ruling(f"job {job.id} ended ({job.state}), and no guard has reported from it")
        if announcement:
            twins = (other for other in self._entries if other.fingerprint == entry.fingerprint)
            resubmitted_at = max((other.submitted_at for other in twins if other is not entry), default=0)
            submission = self._submission(entry, ticket)
            has_reported = announcement != ticket.follows
            ruling = settle(Case(job, announcement, has_reported, submission, queue, token, resubmitted_at))
        if ruling.text:
            self._say(ruling.text)
        if ruling.wait is not None:
            self.again_in = min(self.again_in, ruling.wait)
            return
        # One write both closes this end and records the intent, so a crash can neither lose nor repeat it.
        del ticket.ends[job.task]
        ticket.settled[job.task] = end_of(job)
        if announcement and ruling.order:
            entry.tickets.append(
                Ticket(
                    token=token,
                    task=job.task,
                    follows=announcement,
                    decided_at=time.time(),
                    order=ruling.order,
                    options=ruling.order.options,
                )
            )
        self._registry.save(entry)

    def _send(self, entry: Entry, ticket: Ticket, queue: Queue) -> None:
        """The listing of this round does not show the ticket's token."""
        assert ticket.order and ticket.follows
        receipts = Receipts(self._registry.folder(entry.name), ticket.token, queue)
        tries = receipts.read()
        batch = next((one.batch for one in tries if one.batch), None)
        submission = self._submission(entry, ticket)
        if batch is None and tries and (tries[-1].in_flight or self._asked_at < (ticket.retry_at or 1e99)):
            if tries[-1].in_flight or ticket.retry_at is None:
                refusals = sum(bool(one.complaint) for one in tries)
                wait = _AFTER_REFUSAL * 2 ** (refusals - 1) if tries[-1].complaint else _LATE_ARRIVAL
                ticket.retry_at = None if tries[-1].in_flight else time.time() + wait
                self._registry.save(entry)
            self.again_in = min(self.again_in, max((ticket.retry_at or 0) - time.time(), 1))
            return
        if batch is None and (why := self._reason_to_drop(entry, ticket, tries)):
            from guarded_run.daemon.settling import give_up

            give_up(ticket.follows, submission, why)
            self._complain(f"{ticket.follows.run_dir} is not continued: {why}", submission)
        elif batch is None:
            ticket.retry_at = None
            self._registry.save(entry)
            receipt = receipts.send(len(tries), ticket.order, submission)
            if (batch := receipt.batch) is None:
                self._complain(
                    f"{ticket.follows.run_dir} could not be submitted: {receipt.complaint}", submission
                )
                self.again_in = 0
                return
        if batch:
            self._say(f"{ticket.follows.run_dir} continues in job {batch}")
        ticket.batches, ticket.order = [batch] if batch else [], None
        self._registry.save(entry)

    def _reason_to_drop(self, entry: Entry, ticket: Ticket, tries: Sequence[Receipt]) -> str | None:
        if sum(bool(one.complaint) for one in tries) >= MOST_TRIES:
            return f"{MOST_TRIES} tries to submit it failed: {tries[-1].complaint}"
        if time.time() - ticket.decided_at > TOO_OLD:
            return f"it could not be submitted within {format_duration(TOO_OLD)}"
        if mailbox.collect(entry.mailbox, ticket.task) != ticket.follows:
            return "a job has run it since, though its id was lost"
        return None

    def _submission(self, entry: Entry, ticket: Ticket) -> Submission:
        submission = self._registry.submission(entry.name)
        return submission if ticket.options is None else replace(submission, options=ticket.options)

    def _complain(self, text: str, submission: Submission | None = None) -> None:
        self.troubles += 1
        self._say(Redactor(submission.options, submission.environ).text(text) if submission else text)
