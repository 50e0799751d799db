"""What the supervisor needs to know of a command: its layout, and where its ranks' output goes."""

import glob
import os
import re
from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from guarded_run.commands.command import NO_FILES, Files, Job, read_command
from guarded_run.commands.layout import declared, job_ranks, node_rank, torchrun_value, visible_gpus
from guarded_run.commands.options import Call
from guarded_run.commands.words import UNKNOWN, number
from guarded_run.reading.origins import Layout

_NO_RANK = r"(?!)()"


class RankFiles(Struct, frozen=True):
    """Files that hold the ranks' output, mostly one for each."""

    glob: str
    rank_pattern: str  # group 1 is the rank in a path
    local: bool  # the rank counts within a node
    echoed: bool  # the same text is on the console


class Described(Struct, frozen=True):
    layout: Layout
    launchers: tuple[str, ...] = ()  # outermost first
    rank_files: tuple[RankFiles, ...] = ()
    needs_log_dir: bool = False  # torchrun would hide output in a temporary folder; set PET_LOG_DIR
    ends_with_a_rank: bool = False  # the command is a launcher that gives up when one rank dies


def describe(argv: Sequence[str], environ: Mapping[str, str], files: Files = NO_FILES) -> Described:
    """With `files`, it also sees into the shell scripts that the command names."""
    reading = read_command(argv, environ, files)
    job = reading.main
    logs = tuple(_shell_logs(reading.jobs))
    if job is None:
        seen = (call.name for job in reading.jobs for call in job.launchers)
        return Described(Layout(), tuple(dict.fromkeys(seen)), logs)
    ranks, own, launcher = job_ranks(job, files), declared(job), job.launcher
    variables = job.context.variables
    gpus = visible_gpus(variables) or number(variables.get("SLURM_GPUS_ON_NODE"))
    layout = Layout(
        launcher=launcher.name if launcher else None,
        ranks_per_node=ranks.per_node,
        nodes=ranks.nodes,
        node_rank=(0 if ranks.nodes == 1 else node_rank(job, launcher)) if launcher else None,
        gpus_per_node=gpus or (own.per_node if own and own.certain else None),
    )
    rank_files = tuple(found for call in job.launchers for found in _rank_files(job, call))
    torchrun = job.wrapper("torchrun")
    hidden = torchrun and _hidden_streams(job, torchrun) and not torchrun_value(job, torchrun, "log-dir")
    names = tuple(call.name for call in job.launchers)
    is_bare = bool(names) and len(reading.jobs) == 1 and job.wrapper("shell") is None
    gives_up = is_bare and all(_gives_up(job, call) for call in job.launchers)
    return Described(layout, names, rank_files + logs, bool(hidden), gives_up)


def _shell_logs(jobs: Sequence[Job]) -> Iterator[RankFiles]:
    """A wrapper script often sends the training's output to a file."""
    heaviest = max([1, *(job.weight for job in jobs)])
    paths = (
        os.path.normpath(path)
        for job in jobs
        if job.weight == heaviest
        for path in job.context.logs
        if UNKNOWN not in path
    )
    for path in dict.fromkeys(paths):
        if "\0" not in path and not path.startswith(("/dev/", "/proc/")):
            yield RankFiles(glob.escape(path), _NO_RANK, local=False, echoed=False)


def _gives_up(job: Job, launcher: Call) -> bool:
    if launcher.name == "srun":
        option = launcher.find("kill-on-bad-exit")
        return option is not None and option.value != "0"
    goes_on = launcher.find("continuous", "enable-recovery", "disable-auto-cleanup", "elastic-training")
    return not goes_on and torchrun_value(job, launcher, "max-restarts") in (None, "0")


def _rank_files(job: Job, launcher: Call) -> Iterator[RankFiles]:
    if launcher.name == "torchrun":
        yield from _torchrun_files(job, launcher)
    elif launcher.name == "openmpi":
        yield from _open_mpi_files(job, launcher)
    elif launcher.name == "deepspeed" and (folder := _pattern(job, launcher.value("enable-each-rank-log"))):
        yield RankFiles(f"{folder}/*_rank*.log", r"_rank(\d+)\.log$", local=False, echoed=False)
    elif launcher.name in ("mpich", "srun"):
        names = ("outfile-pattern", "errfile-pattern") if launcher.name == "mpich" else ("output", "error")
        for value in dict.fromkeys(launcher.value(name) for name in names):
            yield from _templated_files(job, value or "", "r" if launcher.name == "mpich" else "t", launcher)


def _pattern(job: Job, path: str | None) -> str | None:
    """None if a part is unknown: a wildcard there would match other jobs' files."""
    whole = job.path(path) if path else None
    return glob.escape(whole) if whole else None


def _streams(value: str | None) -> set[str]:
    """`3`, or `0:1,1:2` for single ranks. 1 is stdout and 2 is stderr."""
    masks = [number(part.rpartition(":")[2]) or 0 for part in (value or "").split(",")]
    return {name for bit, name in ((1, "stdout"), (2, "stderr")) if any(mask & bit for mask in masks)}


def _hidden_streams(job: Job, launcher: Call) -> set[str]:
    tee = torchrun_value(job, launcher, "tee") or ""
    redirected = _streams(torchrun_value(job, launcher, "redirects"))
    if ":" in tee or torchrun_value(job, launcher, "local-ranks-filter"):
        return redirected | _streams(tee) if redirected or ":" not in tee else set()
    return redirected - _streams(tee)


def _torchrun_files(job: Job, launcher: Call) -> Iterator[RankFiles]:
    if folder := _pattern(job, torchrun_value(job, launcher, "log-dir")):
        hidden = _hidden_streams(job, launcher)
        for stream in sorted(hidden | _streams(torchrun_value(job, launcher, "tee"))):
            pattern = f"{folder}/*/attempt_*/*/{stream}.log"
            yield RankFiles(pattern, r"/(\d+)/std\w+\.log$", local=True, echoed=stream not in hidden)


def _open_mpi_files(job: Job, launcher: Call) -> Iterator[RankFiles]:
    old, new = launcher.value("output-filename"), launcher.value("output") or ""
    named = re.search(r"(?i)\b(?:dir|file)\w*=([^,]+)", new)
    path, _, qualifiers = (old or (named[1] if named else "")).partition(":")
    echoed = "nocopy" not in f"{qualifiers} {new}".lower()
    if base := _pattern(job, path):
        yield RankFiles(f"{base}/*/rank.*/std*", r"/rank\.(\d+)/std\w+$", local=False, echoed=echoed)
        yield RankFiles(f"{base}.prterun-*", r"\.(\d+)\.(?:out|err)$", local=False, echoed=echoed)


def _templated_files(job: Job, template: str, rank_letter: str, launcher: Call) -> Iterator[RankFiles]:
    variables = job.context.variables
    known = {"j": "SLURM_JOB_ID", "x": "SLURM_JOB_NAME", "A": "SLURM_ARRAY_JOB_ID", "u": "USER"}
    known |= {"a": "SLURM_ARRAY_TASK_ID"}
    if launcher.name == "srun":
        template = re.sub(r"%([jxAau])", lambda field: variables.get(known[field[1]], UNKNOWN), template)
    if template.lower() in ("none", "all") or not (pattern := _pattern(job, template)):
        return
    parts = re.split(r"(%\d*[A-Za-z])", template.rpartition("./")[2])
    ranks = [index for index in range(1, len(parts), 2) if parts[index].endswith(rank_letter)]
    regex = "".join(
        r"(\d+)" if ranks[:1] == [index] else "[^/]*?" if index % 2 else re.escape(part)
        for index, part in enumerate(parts)
    )
    is_rank = bool(ranks) and launcher is job.launcher  # a task that is torchrun holds many ranks
    yield RankFiles(re.sub(r"%\d*[A-Za-z]", "*", pattern), f"{regex}$" if is_rank else _NO_RANK, False, False)
