"""Job scripts and HTCondor submit files: what they ask the scheduler for, and the commands in them."""

import os
import re
import shlex
import unicodedata
from collections.abc import Mapping

from msgspec import Struct

from guarded_run.commands.checks.findings import Finding
from guarded_run.commands.command import Files, Reading, read_command, read_job_script
from guarded_run.commands.layout import Ranks, requested_gpus, slurm_ranks
from guarded_run.commands.options import Call, read_tool
from guarded_run.commands.tools import SRUN
from guarded_run.commands.words import UNKNOWN, Source, number, words_of

_SET_FOR_THE_JOB = ("SLURM_", "PBS_", "CUDA_VISIBLE_DEVICES")


class Request(Struct, frozen=True, kw_only=True):
    scheduler: str | None = None
    gpus: int | None = None  # on each node
    time_limit: str | None = None  # as written
    variables: dict[str, str] = {}  # that the scheduler will set


def read_job_file(
    text: str, path: str, environ: Mapping[str, str], files: Files
) -> tuple[Request, Reading, list[Finding]]:
    findings = _check_form(text, path)
    text = re.sub(r"\r\n?", "\n", text.removeprefix("\ufeff"))
    findings += _check_pasted_characters(text, path)
    text = text.replace("\xa0", " ")
    if re.search(r"(?im)^[ \t]*executable[ \t]*=", text) and re.search(r"(?im)^[ \t]*queue\b", text):
        return *_read_submit_file(text, path, files), []
    request = _slurm_request(text) or _pbs_request(text) or Request()
    if request.scheduler:
        environ = {name: value for name, value in environ.items() if not name.startswith(_SET_FOR_THE_JOB)}
    reading = read_job_script(Source(text, path), {**environ, **request.variables}, files)
    return request, reading, findings + _check_late_directives(text, path)


def _check_form(text: str, path: str) -> list[Finding]:
    """The rest is checked as if these were mended."""
    faults = {
        "Windows or old Mac line endings (CR), which bash and sbatch do not accept": "\r" in text,
        "a byte order mark (BOM), which hides its first line from the system": text.startswith("\ufeff"),
    }
    messages = (
        f"the script has {fault}; convert it with dos2unix" for fault, found in faults.items() if found
    )
    return [Finding("warning", message, "file-form", path, 1) for message in messages]


def _check_pasted_characters(text: str, path: str) -> list[Finding]:
    """As a web page or a word processor leaves them in a command."""
    for line_number, line in enumerate(text.split("\n"), 1):
        code = re.sub(r"""(?!#SBATCH|#PBS)#.*|"[^"]*"|'[^']*'""", "", line)
        if found := re.search(r"\xa0|(?<= )[\u2013\u2014](?=\w)|(?<=[ =])[\u2018\u201c]", code):
            name = unicodedata.name(found[0]).lower()
            message = (
                f"this line has a typographic character ({name}) that the shell takes as a letter; retype it"
            )
            return [Finding("warning", message, "file-form", path, line_number)]
    return []


def _header(text: str) -> str:
    """Schedulers read directives only up to the first command."""
    command = re.search(r"(?m)^[ \t]*[^#\s]", text)
    return text[: command.start()] if command else text


def _check_late_directives(text: str, path: str) -> list[Finding]:
    late = re.compile(r"(?m)^#(?:SBATCH|PBS)[ \t]+-").search(text, len(_header(text)))
    if late is None or "<<" in text[: late.start()]:  # it may be the text of another script
        return []
    message = "this directive comes after the first command, so the scheduler ignores it"
    return [Finding("warning", message, "late-directive", path, text.count("\n", 0, late.start()) + 1)]


def _split(text: str) -> list[str]:
    try:
        return shlex.split(text, comments=True)
    except ValueError:
        return text.split()


def _slurm_request(text: str) -> Request | None:
    lines = re.findall(r"(?m)^#SBATCH[ \t]+(.{0,2000})", _header(text))
    if not lines:
        return None
    calls = [read_tool(SRUN, words_of(_split(line)), 0) for line in lines]
    options = Call("sbatch", (), tuple(option for call in calls for option in call.options))
    asked = slurm_ranks(options)
    if not options.find("ntasks", "ntasks-per-node", "ntasks-per-gpu", "gpus-per-task"):
        asked = Ranks(1, asked.nodes)
    ranks = asked.completed()
    gpus = requested_gpus(options, ranks)
    counts = {
        "SLURM_JOB_NUM_NODES": ranks.nodes,
        "SLURM_NNODES": ranks.nodes,
        "SLURM_NTASKS": ranks.total,
        "SLURM_NTASKS_PER_NODE": ranks.per_node,
        "SLURM_GPUS_ON_NODE": gpus,
        "SLURM_GPUS_PER_NODE": options.count("gpus-per-node"),
        "SLURM_PROCID": 0,  # in the script itself, as against srun's tasks
        "SLURM_NODEID": 0,
    }
    variables = {name: str(count) for name, count in counts.items() if count is not None}
    variables |= {"SLURM_JOB_ID": UNKNOWN, "SLURM_SUBMIT_DIR": "."}
    return Request(scheduler="slurm", gpus=gpus, time_limit=options.value("time"), variables=variables)


def _pbs_request(text: str) -> Request | None:
    lines = " ".join(re.findall(r"(?m)^#PBS[ \t]+([^#\n]*)", _header(text)))
    if not lines:
        return None
    resources = dict(re.findall(r"\b(select|nodes|mpiprocs|ppn|n?gpus)=(\d{1,9})\b", lines))
    if re.search(r"(?:select|nodes)=\S*\+", lines):  # chunks of several kinds
        resources = {}
    counts = {"PBS_NUM_NODES": ("select", "nodes"), "PBS_NUM_PPN": ("mpiprocs", "ppn")}
    variables = {name: resources[key] for name, keys in counts.items() for key in keys if key in resources}
    walltime = re.search(r"walltime=([\d:]+)", lines)
    return Request(
        scheduler="pbs",
        gpus=number(resources.get("ngpus") or resources.get("gpus")),
        time_limit=walltime[1] if walltime else None,
        variables=variables | {"PBS_JOBID": UNKNOWN, "PBS_O_WORKDIR": "."},
    )


def _read_submit_file(text: str, path: str, files: Files) -> tuple[Request, Reading]:
    macros: dict[str, str] = {}
    for name, value in re.findall(r"(?m)^[ \t]*([+\w.]+)[ \t]*=(.*)", text.replace("\\\n", "")):
        expanded = re.sub(
            r"\$\((\w+)\)", lambda macro: macros.get(macro[1].lower(), UNKNOWN), value.strip()[:4000]
        )
        macros[name.lower()] = expanded[:16_000]
    executable = os.path.join(os.path.dirname(path) or ".", macros.get("executable", ""))
    environment = macros.get("environment", "")
    settings = _condor_words(environment) if environment.startswith('"') else environment.split(";")
    argv = ["env", *(item.strip() for item in settings if "=" in item), executable]
    request = Request(
        scheduler="htcondor",
        gpus=number(macros.get("request_gpus")),
        time_limit=macros.get("allowed_execute_duration") or macros.get("allowed_job_duration"),
    )
    return request, read_command([*argv, *_condor_words(macros.get("arguments", ""))], {}, files)


def _condor_words(text: str) -> list[str]:
    """In double quotes, single ones group words, and a doubled quote is a literal one."""
    if not text.startswith('"'):
        return text.split()
    words = re.findall(r"(?:[^\s']|'(?:[^']|'')*')+", text[1:].removesuffix('"').replace('""', '"'))
    return [re.sub(r"'((?:[^']|'')*)'", lambda part: part[1].replace("''", "'"), word) for word in words]
