"""Slurm from outside a job."""

import re
import shlex
from collections.abc import Collection, Mapping, Sequence
from contextlib import suppress

from guarded_run.causes import Cause
from guarded_run.schedulers import mailbox
from guarded_run.schedulers.calls import UnansweredError, call
from guarded_run.schedulers.hostlists import expand
from guarded_run.schedulers.protocol import SchedulerError
from guarded_run.schedulers.queue import CONTINUES_VARIABLE, Job, Order, Queue, Sequel, Submission
from guarded_run.schedulers.scontrol import mebibytes, number, scontrol
from guarded_run.schedulers.slurm_resources import more_memory, read_pool

_ENDS = {
    "BOOT_FAIL": Cause.NODE_FAILURE,
    "CANCELLED": Cause.CANCELLED,
    "COMPLETED": None,
    "DEADLINE": Cause.CANCELLED,  # the user's own date has passed
    "FAILED": None,
    "NODE_FAIL": Cause.NODE_FAILURE,
    "OUT_OF_MEMORY": Cause.HOST_OOM,
    "PREEMPTED": Cause.PREEMPTED,
    "TIMEOUT": Cause.WALLTIME,
}
# By scontrol's names. The comment is free text, so it comes last.
_DETAILS = ("Partition", "NodeList", "NumNodes", "NumCPUs", "TRES", "MinMemory", "Comment")
_SQUEUE = (
    "JobID,ArrayJobID,ArrayTaskID,State,BatchHost,Partition,NodeList,NumNodes,NumCPUs,tres-alloc,MinMemory"
)
_SACCT = "JobID,State,Partition,NodeList,NNodes,NCPUS,AllocTRES"
_TOKEN = re.compile(r"guarded-run:(\S+)$")
_SHORT = {"--exclude": "-x", "--dependency": "-d", "--clusters": "-M", "--wait": "-W", "--hold": "-H"}
_MOST_EXCLUDED = 64


class _Options:
    """What sbatch would take from a script's directives, its own variables and its command line."""

    def __init__(self, submission: Submission) -> None:
        self.words: list[str] = []
        for line in map(str.strip, submission.text().splitlines()):
            if line and not line.startswith("#"):
                break
            if line.startswith("#SBATCH"):
                with suppress(ValueError):  # sbatch will say what is wrong
                    self.words += shlex.split(line[7:], comments=True)
        for name in ("export", "no-requeue", "open-mode", "clusters", "wait"):
            if value := submission.environ.get("SBATCH_" + name.upper().replace("-", "_")):
                self.words.append(f"--{name}={value}")
        self.words += submission.options

    def value(self, option: str) -> str | None:
        """The last that is given. Of a switch, only whether it is None tells anything."""
        found, short = None, _SHORT.get(option, option)
        for word, following in zip(self.words, [*self.words[1:], ""], strict=False):
            if word in (option, short):
                found = following
            elif word.startswith(f"{option}="):
                found = word.partition("=")[2]
            elif short != option and word.startswith(short):
                found = word[2:]
        return found

    def requeueing(self) -> list[str]:
        """Some sites turn it off unless a job asks."""
        return ["--requeue"] if self.value("--no-requeue") is None else []


class SlurmQueue(Queue):
    name = "slurm"
    program = "sbatch"
    site_variables = ("SLURM_CONF", "SLURM_CONF_SERVER")

    def __init__(self, environ: Mapping[str, str]) -> None:
        # These would filter the list of jobs, and a job that is not listed counts as gone.
        self._environ = {
            n: v for n, v in environ.items() if not n.startswith(("SQUEUE_", "SACCT_", "SINFO_"))
        }

    def cluster(self) -> str:
        config = scontrol(self._environ, "show", "config")
        if match := re.search(r"^ClusterName\s*=\s*(\S+)", config, re.MULTILINE):
            return match[1]
        raise SchedulerError("scontrol shows no ClusterName")

    def first(self, submission: Submission, token: str, bad_nodes: Sequence[str]) -> Order:
        given = _Options(submission)
        for option in ("--wait", "--clusters", "--test-only", "--wrap"):
            if given.value(option) is not None:
                raise SchedulerError(f"a job that is submitted with {option} cannot be looked after")
        added = [] if given.value("--open-mode") else ["--open-mode=append"]
        added += given.requeueing()
        added += self._exclusion(submission, given, added, bad_nodes)[0]
        variables = {mailbox.VARIABLE: submission.mailbox}
        argv = _sbatch(submission, [*added, *_export(given, variables)])
        notes = (f"added {' '.join(added)}",) if added else ()
        return Order(argv=argv, variables=variables, notes=notes)

    def again(self, submission: Submission, sequel: Sequel) -> Order:
        job, given = sequel.after, _Options(submission)
        if job.task and re.search("SLURM_ARRAY_TASK_(COUNT|MIN|MAX|STEP)", submission.text()):
            raise SchedulerError(
                "the script depends on the size of its array, which one task alone would change"
            )
        memory, changed = self._memory(job, given, more=sequel.changes.more_memory)
        added = ["--open-mode=append", "--begin=now", *memory, *([f"--array={job.task}"] if job.task else [])]
        added += given.requeueing()
        if given.value("--dependency") not in (None, "singleton"):
            added.append("--dependency=")  # it was met before the first job
        exclusion, excluded = self._exclusion(submission, given, added, sequel.changes.exclude)
        if sequel.must_move and sequel.changes.exclude[0] not in excluded:
            raise SchedulerError(f"the job cannot run without {sequel.changes.exclude[0]}")
        comment = f"{given.value('--comment') or ''} guarded-run:{sequel.token}".lstrip()
        variables = {mailbox.VARIABLE: submission.mailbox, CONTINUES_VARIABLE: sequel.run_dir}
        kept = [word for word in submission.options if word not in ("-H", "--hold")]
        return Order(
            argv=_sbatch(
                submission, [*added, *exclusion, f"--comment={comment}", *_export(given, variables)], kept
            ),
            variables=variables,
            options=(*kept, *(memory if changed else ())),
            changed=(*changed, *(f"+ {option}" for option in exclusion)),
        )

    def batch_in(self, answer: str) -> str | None:
        match = re.search(r"^([0-9]+)(?:;\S+)?\n", answer, re.MULTILINE)
        return match[1] if match else None

    def jobs(self, batches: Collection[str]) -> list[Job]:
        fields = _SQUEUE.replace(",", ":|,") + ":|,Comment:"
        argv = ["squeue", "--me", "--all", "--noheader", "--states=all", f"--Format={fields}"]
        jobs = []
        for line in call(argv, env=self._environ, timeout=60).split("\n"):
            row = [value.strip() for value in line.split("|", 4 + len(_DETAILS))]
            if len(row) == 5 + len(_DETAILS) and row[0].isdecimal() and row[1].isdecimal():
                _, batch, task, state, host, *details = row
                jobs.append(_job(batch, "" if task == "N/A" else task, state, host, details))
        return jobs

    def search(self, missing: Collection[str]) -> list[Job]:
        """squeue forgets a job some minutes after its end."""
        if not missing:
            return []
        argv = ["sacct", "--allocations", "--noheader", "--parsable2", f"--format={_SACCT}"]
        try:
            lines = call([*argv, f"--jobs={','.join(missing)}"], env=self._environ, timeout=60).split("\n")
        except UnansweredError:
            raise
        except SchedulerError:  # many sites keep no accounts
            return []
        jobs = []
        for row in (line.split("|") for line in lines):
            batch, _, task = row[0].partition("_")
            if len(row) == 7 and batch.isdecimal():
                state = row[1].partition(" ")[0]  # as in "CANCELLED by 1000"
                jobs.append(_job(batch, task, state, None, row[2:]))
        # The database can lag, or miss a job's end for good. Only squeue can tell that a job is alive.
        return [job for job in jobs if job.ended]

    def _memory(self, job: Job, given: _Options, *, more: bool) -> tuple[list[str], tuple[str, ...]]:
        """The option and a diff. What the job had last is kept, as its guard may have raised it."""
        record = dict(job.details)
        per_cpu = given.value("--mem-per-cpu") is not None
        option, field = ("--mem-per-cpu", "MinMemoryCPU") if per_cpu else ("--mem", "MinMemoryNode")
        total = mebibytes(dict(pair.partition("=")[::2] for pair in record.get("TRES", "").split(",")), "mem")
        size = (total or 0) // (number(record, "NumCPUs" if per_cpu else "NumNodes") or 1)
        if not more:
            had = mebibytes(record, "MinMemory")
            return [f"{option}={had}M"] if had and given.value(option) else [], ()
        if given.value("--mem-per-gpu") is not None:
            record["MemPerTres"] = "gpu"
        memory = more_memory(record | {field: str(size)}, read_pool(self._environ, record))
        if isinstance(memory, str):
            raise SchedulerError(memory)
        return [f"{option}={memory.after}M"], (f"- {option}={memory.before}M", f"+ {option}={memory.after}M")

    def _exclusion(
        self, submission: Submission, given: _Options, added: Sequence[str], wanted: Sequence[str]
    ) -> tuple[list[str], list[str]]:
        """The option, and its nodes: as many of the first in `wanted` as Slurm can run the job without."""
        own = given.value("--exclude") or ""
        if not wanted or "/" in own:  # a file of names cannot be added to
            return [], []
        known = set(
            call(["sinfo", "--all", "--noheader", "--Node", "--format=%N"], env=self._environ).split()
        )
        nodes = [node for node in dict.fromkeys(wanted) if node in known][:_MOST_EXCLUDED]
        while nodes:
            option = f"--exclude={','.join(dict.fromkeys([*expand(own), *nodes]))}"
            try:
                trial = _sbatch(submission, [*added, option, "--test-only"])
                call(trial, env=submission.environ, cwd=submission.cwd)
            except UnansweredError:
                raise
            except SchedulerError:
                nodes = nodes[: len(nodes) // 2]
            else:
                return [option], nodes
        return [], []


def _sbatch(
    submission: Submission, added: Sequence[str], own: Sequence[str] | None = None
) -> tuple[str, ...]:
    options = submission.options if own is None else own
    return ("sbatch", *options, "--parsable", *added, submission.script, *submission.arguments)


def _export(given: _Options, variables: Mapping[str, str]) -> list[str]:
    listed = (given.value("--export") or "ALL").split(",")
    if listed[0].upper() == "ALL":
        return []
    return [
        "--export="
        + ",".join([*(name for name in listed if name.upper() not in ("NONE", "NIL")), *variables])
    ]


def _job(batch: str, task: str, state: str, host: str | None, details: Sequence[str]) -> Job:
    record = dict(zip(_DETAILS, details, strict=False))
    token = _TOKEN.search(record.pop("Comment", ""))
    return Job(
        id=f"{batch}_{task}" if task else batch,
        batch=batch,
        task=task,
        token=token[1] if token else None,
        order=int(batch),
        ended=state in _ENDS,
        state=state,
        cause=_ENDS.get(state),
        host=None if host == "n/a" else host,
        details=record,
    )
