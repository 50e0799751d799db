"""Slurm's records of jobs, nodes and partitions. They are read as text: 22.05 has no JSON for them."""

import re
from collections.abc import Mapping

from guarded_run.schedulers.calls import call

Record = dict[str, str]

_FIELD = re.compile(r"(?<!\S)([A-Za-z][\w/:]*)=(\S*)")
# These hold the user's own text, spaces included, and run to the end of their line.
_FREE_TEXT = re.compile(
    r"(?<!\S)(JobName|Command|WorkDir|StdErr|StdIn|StdOut|\w*Comment|Extra|SubmitLine|OS)=(.*)"
)
_UNSET = ("", "(null)", "None", "N/A", "Unknown", "UNLIMITED")
_MIB = {"K": 1 / 1024, "": 1, "M": 1, "G": 1024, "T": 1024**2, "P": 1024**3}


def scontrol(environ: Mapping[str, str], *arguments: str, tries: int = 3, timeout: float = 20.0) -> str:
    # A user's own time format, or SCONTROL_JSON, would change what we read.
    plain = {name: value for name, value in environ.items() if not name.startswith("SCONTROL_")}
    env = plain | {"SLURM_TIME_FORMAT": "%s"}
    return call(["scontrol", *arguments], env=env, tries=tries, timeout=timeout)


def show(environ: Mapping[str, str], kind: str, *names: str, tries: int = 3) -> list[Record]:
    return parse_records(scontrol(environ, "show", kind, *names, tries=tries))


def parse_records(text: str) -> list[Record]:
    """Fields without a value are left out."""
    records: list[Record] = []
    for line in text.split("\n"):
        if re.match(r"(JobId|NodeName|PartitionName|ReservationName)=", line):
            records.append({})
        if records:
            free = _FREE_TEXT.search(line)
            fields = [*_FIELD.findall(line[: free.start()]), free.groups()] if free else _FIELD.findall(line)
            for name, value in fields:
                records[-1].setdefault(name, value)
    return [{name: value for name, value in record.items() if value not in _UNSET} for record in records]


def number(record: Mapping[str, str], name: str) -> int | None:
    """Of a range such as `NumNodes=2-4`, its start."""
    match = re.fullmatch(r"([0-9]{1,18})(?:-[0-9]+)?", record.get(name, ""))
    return int(match[1]) if match else None


def mebibytes(record: Mapping[str, str], name: str) -> int | None:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)([KMGTP]?)", record.get(name, ""))
    return round(float(match[1]) * _MIB[match[2]]) if match else None
