"""Makes a record's text safe to show. The guard wrote it redacted, but a folder may come from anywhere."""

import msgspec

from guarded_run.judging.findings import Group
from guarded_run.records.redaction import Redactor
from guarded_run.summary import Summary
from guarded_run.views.runs import Run

_REDACTOR = Redactor()


def clean_line(text: str) -> str:
    return " ".join(_REDACTOR.data(text).split())


def cleaned(run: Run) -> Run:
    return msgspec.structs.replace(run, summary=msgspec.convert(_REDACTOR.data(run.summary), Summary))


def cleaned_groups(groups: list[Group]) -> list[Group]:
    return msgspec.convert(_REDACTOR.data(groups), list[Group])
