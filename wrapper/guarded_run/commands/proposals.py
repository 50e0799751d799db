"""Decides which remedy to try next, and which earlier one to take back."""

from collections.abc import Callable, Iterable, Sequence

from msgspec import Struct
from msgspec.structs import replace

from guarded_run.causes import Cause
from guarded_run.commands.draft import Draft
from guarded_run.commands.launch import Change, Correction, Edit, Proposal
from guarded_run.commands.remedies import Remedy

_HANGS = {Cause.STALL, Cause.COLLECTIVE_TIMEOUT}
_ONE_NODE_OF_SEVERAL = "The guard sees one node of several, and all must make the same change"

# Gives the command with these changes' edits, and then the further ones, applied.
Drafter = Callable[[Sequence[Change], Sequence[Edit]], Draft]


class Trial(Struct, frozen=True):
    """The attempt that failed, and how far each attempt got."""

    attempt: int
    cause: Cause
    steps: dict[int, int]

    def helped(self, change: Change) -> bool:
        later = (step for attempt, step in self.steps.items() if attempt > change.attempt)
        return max(later, default=0) > self.steps.get(change.attempt, 0)

    def refutes(self, change: Change) -> bool:
        recurred = self.cause is change.cause or {self.cause, change.cause} <= _HANGS
        return recurred and not self.helped(change)


def take_back(changes: Sequence[Change], trial: Trial) -> tuple[list[Change], list[Correction]]:
    """The history without what did not help, and the corrections that this undoes."""
    remaining, undone = [], []
    for change in changes:
        correction = change.correction
        if not correction.taken_back and not change.kept and trial.refutes(change):
            change = replace(change, correction=replace(correction, taken_back=True))
            diff = tuple({"+": "-", "-": "+"}[line[0]] + line[1:] for line in reversed(correction.diff))
            undone.append(replace(change.correction, reason="it did not help", diff=diff))
        remaining.append(change)
    return remaining, undone


def choose(
    remedies: Iterable[Remedy], changes: Sequence[Change], trial: Trial, draft: Drafter, *, is_alone: bool
) -> Proposal:
    """One correction at a time, so that its effect can be told. `is_alone`: other nodes would not follow."""
    advice: list[str] = []
    suggested = None
    for remedy in remedies:
        if not remedy.edits:
            advice.append(remedy.reason)
            continue
        if not remedy.repeats and _was_tried(remedy, changes, trial):
            if remedy.name == "free-port":
                advice.append("A free port was taken too, so the job probably collides with itself.")
            continue
        edited = draft(changes, remedy.edits)
        if not edited.diff:
            continue
        needs = _ONE_NODE_OF_SEVERAL if is_alone else remedy.needs
        if edited.by_hand or needs:
            advice.append(_by_hand(remedy, edited, needs))
            suggested = suggested or (None if edited.by_hand else remedy.edits)
            continue
        correction = Correction(name=remedy.name, reason=remedy.reason, diff=tuple(edited.diff))
        change = Change(
            correction=correction,
            edits=tuple(remedy.edits),
            cause=trial.cause,
            attempt=trial.attempt,
            kept=remedy.repeats,
        )
        return Proposal(corrections=(correction,), changes=(*changes, change))
    return Proposal(advice=tuple(advice), suggestion=tuple(suggested or ()), changes=tuple(changes))


def _was_tried(remedy: Remedy, changes: Sequence[Change], trial: Trial) -> bool:
    earlier = [change for change in changes if change.correction.name == remedy.name]
    # A port that served the job may be taken by the time of a later restart.
    return bool(earlier) and not (remedy.name == "free-port" and trial.helped(earlier[-1]))


def _by_hand(remedy: Remedy, edited: Draft, needs: str | None) -> str:
    removed, added = (" ".join(line[2:] for line in edited.diff if line[0] == sign) for sign in "-+")
    edit = (
        f"change `{removed}` to `{added}`"
        if removed and added
        else f"add `{added}`"
        if added
        else f"remove `{removed}`"
    )
    return f"In {edited.by_hand or 'the command'}, {edit}: {remedy.reason}." + (f" {needs}." if needs else "")
