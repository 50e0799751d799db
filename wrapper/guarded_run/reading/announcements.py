"""The details of a line that announces a save or a resume."""

import re

from guarded_run.reading.lines import text_of

_LONGEST = 2000
_BEFORE_A_STEP = rb"(?<![a-z])(?:step|iter|iteration)s?[ _=:#(-]{0,12}|checkpoint-|@ (?=\d+ updates)"


def step_in(line: bytes) -> int | None:
    found = re.search(rb"(?i)(?:" + _BEFORE_A_STEP + rb")(\d{1,15})(?!\d|\.\d)", line[:_LONGEST])
    return int(found[1]) if found else None


def path_in(line: bytes) -> str | None:
    found = re.search(rb"(?:to|at|in|checkpoint:?) ['\"]?([\w.~-]{0,200}/[^\s'\",]{1,900})", line[:_LONGEST])
    return text_of(found[1]).rstrip(".") if found else None
