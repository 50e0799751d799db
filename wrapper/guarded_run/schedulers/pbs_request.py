"""What a PBS job asked for, and the qsub command that asks for it again.

The user's own words are replayed, not the job's attributes: sites rewrite those, and refuse them as input.
"""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from guarded_run.schedulers.pbs_jobs import JOB_ID, PbsJob
from guarded_run.schedulers.protocol import SchedulerError

Option = tuple[str, str]

_WITH_VALUE = "aAcCejJklmMNopPqrRSuvW"
_SWITCHES = "fhIVXz"
_FOR_ONE_JOB = ("-a", "-h", "-J", "-z")
_MEMORY = re.compile(r"(?<![\w.])mem=([0-9]{1,18})([kmgt]?)b?(?![\w.])", re.IGNORECASE)
_BYTES = {"": 1, "k": 1 << 10, "m": 1 << 20, "g": 1 << 30, "t": 1 << 40}


def parse_options(words: Sequence[str]) -> list[Option]:
    """qstat joins arguments with spaces, so a word that is no option belongs to the value before it."""
    options: list[Option] = []
    rest = iter(words)
    for word in rest:
        if not word.startswith("-"):
            if not options or options[-1][0][1] not in _WITH_VALUE:
                raise SchedulerError(f"{word[:60]!r} is not an option of qsub")
            options[-1] = options[-1][0], f"{options[-1][1]} {word}"
            continue
        letters = word[1:].lstrip(_SWITCHES)
        options += [(f"-{switch}", "") for switch in word[1 : len(word) - len(letters)]]
        if letters[:1] and letters[0] not in _WITH_VALUE:
            raise SchedulerError(f"{word[:60]!r} is not an option of qsub")
        if letters:
            options.append((f"-{letters[0]}", letters[1:] or next(rest, "")))
    return options


def submitted_with(job: PbsJob, present: Mapping[str, str]) -> tuple[list[Option], str | None]:
    """The options on a job's qsub line, and the script that it named."""
    line = job.submit_arguments
    for name, value in job.submitted_variables(present).items():
        if " " in value:  # or `-v ARGS="-q debug"` would turn into an option
            line = re.sub(rf"(?<![\w]){re.escape(name)}=(['\"]?){re.escape(value)}\1", name, line)
    words = line.split()
    if "--" in words:
        raise SchedulerError("the job was submitted as a command, not as a script")
    options = parse_options([*words[:-1], "-f"])
    if not words or words[-1].startswith("-") or options[-1:] != [("-f", "")]:
        return parse_options(words), None  # the script came on standard input
    return options[:-1], words[-1]


def directives_in(script: str) -> list[Option]:
    options: list[Option] = []
    for line in map(str.strip, re.sub(r"(?m)^(#PBS.*)\\\n", r"\1", script).splitlines()):
        if line and not line.startswith(("#", ":")):
            break
        if line.startswith("#PBS"):
            try:
                options += parse_options(shlex.split(line[4:], comments=True))
            except ValueError as error:
                raise SchedulerError(f"{line[:60]!r}: {error}") from None
    return options


def words_of(options: Iterable[Option]) -> tuple[str, ...]:
    return tuple(
        word for flag, value in options for word in ((flag, value) if flag[1] in _WITH_VALUE else (flag,))
    )


def _pairs(text: str) -> list[str]:
    """`a=1,b=2,3` holds two."""
    return re.split(r",(?=[A-Za-z_][\w-]*=)", text)


class Request(Struct, frozen=True):
    options: list[Option]
    directives: list[Option]

    def value(self, flag: str) -> str | None:
        return dict([*self.directives, *self.options]).get(flag)

    def with_option(self, flag: str, value: str) -> "Request":
        return replace(self, options=[*(o for o in self.options if o[0] != flag), (flag, value)])

    def without(self, flag: str, *names: str) -> "Request":
        """Drops `name=value` from the lists that `-l` and `-W` take."""
        kept = []
        for option, value in self.options:
            if option == flag:
                value = ",".join(pair for pair in _pairs(value) if pair.partition("=")[0] not in names)
            if value or option != flag:
                kept.append((option, value))
        return replace(self, options=kept)

    def following(self, job_id: str, workdir: str) -> "Request":
        """For the job that continues `job_id`."""
        match = JOB_ID.fullmatch(job_id)
        if match is None:
            raise SchedulerError(f"{job_id[:60]!r} is not the id of a PBS job")
        request = replace(self, options=[o for o in self.options if o[0] not in _FOR_ONE_JOB])
        request = request.without("-W", "depend", "block", "run_count")
        if index := match[2]:  # an array must span two indices, but its step may skip the second
            request = request.with_option("-J", f"{index}-{int(index) + 1}:2")
        for flag in ("-o", "-e"):  # PBS cannot append, and would overwrite the log so far
            path = self.value(flag)
            if path and _names_one_file(os.path.join(workdir, path.rpartition(":")[2])):
                stem = re.sub(r"\.after-[0-9]+$", "", path)
                request = request.with_option(flag, f"{stem}.after-{match[1]}")
        return request

    def with_more_memory(self, most: int, hosts: Sequence[str]) -> tuple["Request", tuple[str, ...]]:
        """Twice as much, but no more than `most` MiB a node: PBS would accept that and never run the job."""
        # Among directives the first wins, and on the command line the last.
        lists = [value for flag, value in (*reversed(self.directives), *self.options) if flag == "-l"]
        resources = dict(pair.partition("=")[::2] for value in lists for pair in _pairs(value))
        name = "select" if "select" in resources else "mem"
        before = f"{name}={resources.get(name, '')}"
        if not _MEMORY.search(before):
            raise SchedulerError("the job does not say how much memory it needs; add mem= to its request")
        # `mem` outside a select statement is for the whole job.
        counts = Counter(hosts).values() or [1]
        limit = most // max(counts) if name == "select" else most * len(counts)

        def doubled(match: re.Match[str]) -> str:
            size = int(match[1]) * _BYTES[match[2].lower()] >> 20
            return f"mem={min(2 * size, limit)}mb" if 0 < size < limit else match[0]

        if (after := _MEMORY.sub(doubled, before)) == before:
            raise SchedulerError("the job already asks for all the memory of a node")
        options = [*self.without("-l", name).options, ("-l", after)]
        return replace(self, options=options), (f"- -l {before}", f"+ -l {after}")

    def exporting(self, variables: Mapping[str, str]) -> "Request":
        """Adds to `-v`, of which only the last counts. qsub must have them in its environment as well."""
        listed = (f"{n}={v}" if re.fullmatch(r"[\w/.@\[\]-]+", v) else n for n, v in variables.items())
        return self.with_option("-v", ",".join(filter(None, [self.value("-v"), *listed])))

    def argv(self, script: str) -> tuple[str, ...]:
        return ("qsub", *words_of(self.options), os.path.join(".", script) if script[:1] == "-" else script)


def _names_one_file(path: str) -> bool:
    return not (path.endswith("/") or path.startswith("/dev/") or os.path.isdir(path))
