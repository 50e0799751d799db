"""PBS from outside a job."""

import getpass
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from guarded_run.schedulers import mailbox
from guarded_run.schedulers.calls import call
from guarded_run.schedulers.pbs import batch_in
from guarded_run.schedulers.pbs_jobs import JOB_ID, TOKEN_VARIABLE, PbsJob, qstat, with_history
from guarded_run.schedulers.pbs_request import (
    Request,
    directives_in,
    parse_options,
    submitted_with,
    words_of,
)
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.queue import CONTINUES_VARIABLE, Job, Order, Queue, Sequel, Submission

_MOST_IDS = 20_000  # they must fit on one command line


class PbsQueue(Queue):
    name = "pbs"
    program = "qsub"
    site_variables = ("PBS_CONF_FILE", "PBS_DEFAULT", "PBS_SERVER")

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def cluster(self) -> str:
        for line in call(["qstat", "-B", "-f"], env=self._environ).splitlines():
            if line.startswith("Server:"):
                return line.partition(":")[2].strip()
        raise SchedulerError("qstat -B names no server")

    def first(self, submission: Submission, token: str, bad_nodes: Sequence[str]) -> Order:
        if submission.arguments:
            raise SchedulerError("qsub passes no arguments to a script; use -v NAME=VALUE")
        request = _request(submission)
        for flag in ("-I", "-z"):
            if request.value(flag) is not None:
                raise SchedulerError(f"a job that is submitted with {flag} cannot be looked after")
        variables = {mailbox.VARIABLE: submission.mailbox, TOKEN_VARIABLE: token}
        argv = request.exporting(variables).argv(submission.script)
        return Order(argv=argv, variables=variables)

    def again(self, submission: Submission, sequel: Sequel) -> Order:
        job = sequel.after
        request = _request(submission).following(job.id, submission.cwd)
        if "resources" in job.details:  # its guard may have raised them
            resources = parse_options(shlex.split(job.details["resources"]))
            request = Request([*(o for o in request.options if o[0] != "-l"), *resources], request.directives)
        changed: tuple[str, ...] = ()
        if sequel.changes.more_memory:
            hosts = job.details.get("hosts", "").split()
            request, changed = request.with_more_memory(sequel.node_memory, hosts)
        variables = {
            mailbox.VARIABLE: submission.mailbox,
            TOKEN_VARIABLE: sequel.token,
            CONTINUES_VARIABLE: sequel.run_dir,
        }
        argv = request.exporting(variables).argv(submission.script)
        return Order(argv=argv, variables=variables, options=words_of(request.options), changed=changed)

    def batch_in(self, answer: str) -> str | None:
        return batch_in(answer)

    def jobs(self, batches: Collection[str]) -> list[Job]:
        if not batches:  # qstat would list everybody's
            return []
        # Without -E each id is a request of its own, and OpenPBS 23 prints only the first as JSON.
        found = with_history(
            lambda *history: qstat(self._environ, *history, "-E", "-t", *batches, timeout=120)
        )
        return [job for job_id, record in found.items() if (job := _job(job_id, record))]

    def search(self, missing: Collection[str]) -> list[Job]:
        """qstat cannot both pick a user's jobs and print JSON."""
        argv = ["qselect", "-u", getpass.getuser()]
        listed = with_history(lambda *history: call([*argv, *history], env=self._environ, timeout=60).split())
        return self.jobs([word for word in listed if JOB_ID.fullmatch(word)][-_MOST_IDS:])


def _request(submission: Submission) -> Request:
    return Request(parse_options(submission.options), directives_in(submission.text()))


def _job(job_id: str, record: PbsJob) -> Job | None:
    match = JOB_ID.fullmatch(job_id)
    if match is None or (match[2] == "" and record.ended):  # a finished array says nothing of its tasks
        return None
    details = {}
    if record.ended:
        details["hosts"] = " ".join(record.hosts)
        with suppress(SchedulerError):
            if resources := [option for option in submitted_with(record, {})[0] if option[0] == "-l"]:
                details["resources"] = shlex.join(words_of(resources))
    return Job(
        id=job_id,
        batch=f"{match[1]}[]{match[3] or ''}" if match[2] else job_id,
        task=match[2] or "",
        token=str(record.variables.get(TOKEN_VARIABLE, "")) or None,
        order=int(match[1]),
        ended=record.ended,
        state=f"exit status {record.exit_status}" if record.exit_status is not None else record.state,
        cause=record.cause,
        host=next(iter(record.hosts), None),
        details=details,
    )
