"""Where a job's rendezvous port is written."""

import re

from msgspec import Struct

from guarded_run.commands.command import Job
from guarded_run.commands.layout import torchrun_value
from guarded_run.commands.options import Call, Option
from guarded_run.commands.tools import SPAWNERS
from guarded_run.commands.words import number

_USUAL_PORT = 29500
_USUAL_C10D_PORT = 29400
_OPTIONS = {"accelerate": "--main_process_port", "deepspeed": "--master_port", "torchrun": "--master_port"}
_PROGRAM_OPTIONS = ("master-port", "dist-port", "dist-url", "init-method", "distributed-port")


class Port(Struct, frozen=True):
    number: int | None
    call: Call | None  # None: it is the variable MASTER_PORT
    option: str = ""
    host: str = ""  # what comes before the port in the value, with the colon
    given: bool = True  # False: the launcher's default


def rendezvous_port(job: Job) -> Port | None:
    """None where the launcher picks a free one."""
    launcher = job.wrapper(*SPAWNERS)
    if launcher is None:
        if option := job.program.find(*_PROGRAM_OPTIONS):
            return _in_option(job.program, option)
        return Port(number(job.context.variables.get("MASTER_PORT")), None)
    name = _OPTIONS[launcher.name]
    if launcher.name != "torchrun":
        return _plain(launcher, name, launcher.value(name))
    endpoint = torchrun_value(job, launcher, "rdzv-endpoint")
    is_static = torchrun_value(job, launcher, "rdzv-backend") in (None, "static")
    if launcher.find("standalone") or (launcher.words[0].text.endswith("tune") and not endpoint):
        return None
    if is_static and not endpoint:
        return _plain(launcher, name, torchrun_value(job, launcher, "master-port"))
    host, port = _split(endpoint or "localhost")
    if not host:
        return Port(_USUAL_C10D_PORT, launcher, "--rdzv_endpoint", f"{port}:", given=False)
    return None if port == "0" else Port(number(port), launcher, "--rdzv_endpoint", host)


def taken_port(job: Job, reported: int | None) -> Port:
    """The port to replace, given the one that the job's error names."""
    usual = rendezvous_port(job)
    if reported and (usual is None or usual.number != reported):
        for option in job.program.options:
            if re.search("port|url|addr|init", option.key) and _split(option.value or "")[1] == str(reported):
                return _in_option(job.program, option)
        if job.context.variables.get("MASTER_PORT") == str(reported) and not job.wrapper(*SPAWNERS):
            return Port(reported, None)
    return usual or Port(reported, None)


def _plain(launcher: Call, option: str, value: str | None) -> Port | None:
    port = Port(number(value) if value else _USUAL_PORT, launcher, option, given=bool(value))
    return None if value == "0" else port


def _in_option(call: Call, option: Option) -> Port:
    host, port = _split(option.value or "")
    if port.startswith("//"):  # env:// or file://
        return Port(None, None)
    return Port(number(port), call, option.spelling.rstrip("="), host)


def _split(address: str) -> tuple[str, str]:
    host, colon, port = address.rpartition(":")
    return ("", address) if address.endswith("]") else (host + colon, port)
