"""All that an attempt's output has shown, as a diagnosis needs it."""

from collections.abc import Hashable, Mapping, Sequence

from msgspec import Struct

from guarded_run.judging.findings import Evidence, Progress
from guarded_run.judging.incidents import Incident
from guarded_run.reading.origins import Layout, Speaker, global_rank


class Case(Struct, frozen=True, kw_only=True):
    incidents: Sequence[Incident]
    outlived: Sequence[Incident]
    identities: Mapping[Speaker, Speaker]
    layout: Layout
    progress: Progress
    steps_begun: bool
    facts: Mapping[str, str]
    line_counts: Mapping[Hashable, int]
    last_lines: Sequence[Evidence]

    def rank_of(self, speaker: Speaker) -> int | None:
        return global_rank(self.identities.get(speaker, speaker), self.layout)

    def ranks_of(self, incident: Incident) -> list[int]:
        return sorted({rank for speaker in incident.speakers if (rank := self.rank_of(speaker)) is not None})
