"""What a process's exit status says."""

import re
import signal

from guarded_run.causes import Cause

KILLED = 128 + signal.SIGKILL
ABORTED = 128 + signal.SIGABRT
_DESCRIPTIONS = {
    "Killed": "SIGKILL",
    "Out Of Memory": "SIGKILL",
    "Segmentation fault": "SIGSEGV",
    "Aborted": "SIGABRT",
    "Bus error": "SIGBUS",
    "Illegal instruction": "SIGILL",
    "Floating point exception": "SIGFPE",
    "Terminated": "SIGTERM",
    "Interrupt": "SIGINT",
    "Hangup": "SIGHUP",
}
_CAUSES = {
    signal.SIGKILL: Cause.HOST_OOM,
    signal.SIGXCPU: Cause.WALLTIME,
    signal.SIGXFSZ: Cause.DISK_FULL,
    **dict.fromkeys((signal.SIGTERM, signal.SIGINT, signal.SIGHUP, signal.SIGQUIT), Cause.CANCELLED),
    **dict.fromkeys(
        (signal.SIGSEGV, signal.SIGABRT, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGTRAP),
        Cause.NATIVE_CRASH,
    ),
}


def exit_code_in(groups: dict[str, str]) -> int | None:
    """As a shell's, from the group `code` (negative for a signal) or `signal` (number, name or words)."""
    if re.fullmatch(r"-?[0-9]{1,4}", text := groups.get("code", "")):
        code = int(text)
        if 240 < code < 255:  # a launcher passed on its child's negative code
            code -= 256
        return 128 - code if code < 0 else code
    if "code" in groups:  # the line says that a process failed, but not how
        return 1
    name = groups.get("signal", "")
    if re.fullmatch(r"[0-9]{1,2}", name):
        return 128 + int(name)
    number = signal.Signals.__members__.get(_DESCRIPTIONS.get(name, name))
    return None if number is None else 128 + number


def cause_of_exit(code: int) -> Cause:
    if code in (126, 127):
        return Cause.ENVIRONMENT
    return next((cause for number, cause in _CAUSES.items() if code == 128 + number), Cause.UNKNOWN)


def describe_exit(code: int) -> str:
    if code - 128 in set(signal.Signals):
        return f"was killed by {signal.Signals(code - 128).name}"
    return f"exited with code {code}"
