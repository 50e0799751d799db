"""The layout of a run folder."""

from pathlib import Path

import msgspec

from guarded_run.errors import UsageError
from guarded_run.summary import FORMAT, Summary


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.summary_json = path / "summary.json"
        self.summary_md = path / "summary.md"
        self.events = path / "events.jsonl"
        self.state = path / "state.json"  # holds the command unredacted
        self.stacks_request = path / "stacks.request"  # the guard answers in `stacks`, and removes it
        self.stacks = path / "stacks.json"
        self.requeue_request = path / "requeue.request"  # asks for a stop as on preemption
        self.lock = path / "guard.lock"

    def attempt(self, number: int) -> Path:
        return self.path / f"attempt-{number}"

    def output(self, number: int, rank: int | None = None) -> Path:
        """Where the start of the output is kept. `output_parts` has the rest."""
        return self.attempt(number) / ("output.log" if rank is None else f"rank-{rank}.log")

    def output_parts(self, number: int, rank: int | None = None) -> list[Path]:
        """The start, then the newest parts as `.1`, `.2`, ... A gap in the numbers is dropped output."""
        start = self.output(number, rank)
        later = (path for path in start.parent.glob(f"{start.name}.*") if path.suffix[1:].isdigit())
        return [start, *sorted(later, key=lambda path: int(path.suffix[1:]))] if start.exists() else []

    def holds_record(self, path: str) -> bool:
        file = Path(path).absolute()
        first = file.relative_to(self.path).parts[0] if self.path in file.parents else ""
        return first.startswith(("attempt-", "earlier-", "summary.", "events.", "state.", "stacks."))

    def read_summary(self) -> Summary:
        try:
            summary = msgspec.json.decode(self.summary_json.read_bytes(), type=Summary)
        except OSError as error:
            raise UsageError(f"{self.path} is not a run folder: summary.json: {error.strerror}") from None
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
            raise UsageError(f"{self.summary_json} is damaged: {error}") from None
        if summary.format > FORMAT:
            raise UsageError(
                f"{self.summary_json} has format {summary.format}; upgrade guarded-run to read it"
            )
        return summary
