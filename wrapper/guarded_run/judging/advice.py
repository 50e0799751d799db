"""What to do next, for a cause and the facts that the output showed. The sentences are in `advice.toml`."""

import string
from collections.abc import Mapping
from functools import cache
from pathlib import Path

import msgspec
from msgspec import Struct

from guarded_run.causes import Cause

_MOST = 3


class _Advice(Struct, frozen=True, forbid_unknown_fields=True):
    """It applies when every fact in `when` and in its text is known, and none in `unless` is."""

    causes: tuple[Cause, ...]
    text: str
    when: tuple[str, ...] = ()  # "name" or "name=value"
    unless: tuple[str, ...] = ()


@cache
def _all_advice() -> list[_Advice]:
    text = Path(__file__).with_name("advice.toml").read_bytes()
    return msgspec.toml.decode(text, type=dict[str, list[_Advice]])["advice"]


def _holds(condition: str, facts: Mapping[str, str]) -> bool:
    name, _, value = condition.partition("=")
    return name in facts and value in ("", facts[name])


def _with_derived(facts: Mapping[str, str]) -> dict[str, str]:
    known = dict(facts)
    numbers = {name: int(text) for name, text in facts.items() if text.isascii() and text.isdigit()}
    if numbers.get("nodes", 1) > 1:
        known["several_nodes"] = "1"
    if numbers.get("reserved_unallocated_mib", 0) >= max(1024, numbers.get("tried_to_allocate_mib", 0)):
        known["fragmented"] = "1"
    if numbers.get("tried_to_allocate_mib", 0) > numbers.get("gpu_capacity_mib", 1 << 60):
        known["larger_than_gpu"] = "1"
    per_node, nodes = numbers.get("declared_devices"), numbers.get("declared_nodes", 1)
    if per_node and numbers.get("world_size", 0) > per_node * nodes:
        known |= {"fitting_ranks_per_node": str(per_node), "fitting_ranks": str(per_node * nodes)}
    return known


def advice_for(cause: Cause, facts: Mapping[str, str], *, specific_only: bool = False) -> tuple[str, ...]:
    known = _with_derived(facts)
    found = []
    for advice in _all_advice() if cause is not Cause.NONE else ():
        needs = [*advice.when, *(name for _, name, _, _ in string.Formatter().parse(advice.text) if name)]
        if cause not in advice.causes or (specific_only and not needs):
            continue
        if all(_holds(need, known) for need in needs) and not any(_holds(c, known) for c in advice.unless):
            found.append(advice.text.format_map(known))
    return tuple(found[:_MOST])
