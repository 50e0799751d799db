"""Brings an attempt's output, from the pipes and from files, to its account and its record."""

import glob
import re
import time
from collections.abc import Callable, Hashable, Iterator

import anyio

from guarded_run.cluster.roles import origin as own_origin
from guarded_run.commands.outputs import RankFiles
from guarded_run.judging.account import Account
from guarded_run.probing.job_environment import progress_file
from guarded_run.process.relay import Relay
from guarded_run.process.tail import Tail
from guarded_run.reading.origins import Origin, Speaker, global_rank
from guarded_run.records.output import OutputCopies
from guarded_run.supervisor.clock import AttemptClock
from guarded_run.supervisor.run import Run

_GATHER = 0.05  # a chatty job's lines are read in batches
_TURN = 0.05  # the longest that reading keeps the loop to itself
_SWEEP_EVERY = 0.25
_SWEEP_SHARE = 0.05  # of a core, for opening files
_DISCOVERY_SHARE = 0.02
_LAST_SWEEP = 10.0
_TORCHRUN_FILES = RankFiles("*/attempt_*/*/std*.log", r"/(\d+)/std\w+\.log$", local=True, echoed=False)


class Listener:
    """Create it before the launch: what the files hold by then is passed over."""

    def __init__(self, run: Run, number: int, clock: AttemptClock, on_read: Callable[[], None]) -> None:
        self._run, self._clock, self._on_read = run, clock, on_read
        self.account = Account(run.rulebook, run.described.layout)
        if total := next((a.total_steps for a in reversed(run.attempts) if a.global_steps), None):
            self.account.expect_steps(total)
        self.is_urgent = False
        self._origin = own_origin(run.role, run.recorder.state.command, run.described)
        folder = run.recorder.folder
        self._copies = OutputCopies(folder, number, run.described.layout)
        # An echo with torchrun's prefix says all that the file does.
        self._rank_files = {f.glob: f for f in run.described.rank_files if not (f.echoed and f.local)}
        self.variables = {}
        if run.described.needs_log_dir:
            self.variables["PET_LOG_DIR"] = log_dir = str(folder.attempt(number) / "torchrun")
            self._rank_files[f"{glob.escape(log_dir)}/{_TORCHRUN_FILES.glob}"] = _TORCHRUN_FILES
        patterns = [*self._rank_files, *run.settings.follow, glob.escape(str(progress_file(folder.path)))]
        self._tail = Tail(patterns, self._is_ours)

    def _is_ours(self, pattern: str, path: str) -> bool:
        """A broad --follow must not read the guard's own records back."""
        return pattern in self._run.settings.follow and self._run.recorder.folder.holds_record(path)

    def _read(self, source: Hashable, data: bytes, origin: Origin, *, echoed: bool = False) -> None:
        with self._run.announcer.contained("reading the output"):
            speaker = Speaker(origin.rank, origin.local_rank)
            self._copies.write(source, data, global_rank(speaker, self._run.described.layout), echoed=echoed)
            self.account.feed(source, data, self._clock.now(), origin)
            self._on_read()

    def _pipe_chunks(self, relay: Relay) -> Iterator[int]:
        while chunk := relay.take():
            self._read(*chunk, self._origin)
            yield len(chunk[1])

    def _file_chunks(self) -> Iterator[int]:
        for pattern, path, data in self._tail.sweep():
            if data:
                origin = Origin()
                files = self._rank_files.get(pattern)
                if files and (match := re.search(files.rank_pattern, path)):
                    origin = Origin(local_rank=int(match[1])) if files.local else Origin(rank=int(match[1]))
                self._read(path, data, origin, echoed=bool(files and files.echoed))
            yield len(data)

    async def _consume(self, chunks: Iterator[int], limit: float = float("inf")) -> int:
        total, began = 0, time.monotonic()
        turn_began = began
        for size in chunks:
            total += size
            if (now := time.monotonic()) - turn_began > _TURN:
                if now - began > limit:
                    break
                await anyio.lowlevel.checkpoint()
                turn_began = time.monotonic()
        return total

    def read_other_nodes(self) -> None:
        for source, data, origin in self._run.others.take_output() if self._run.others else ():
            self._read(source, data, origin)

    async def follow_pipes(self, relay: Relay) -> None:
        read_at = 0.0
        while True:
            await relay.arrived.wait()
            # Resting before a read, not after it, costs a job that prints rarely no second wake-up.
            if not self.is_urgent and (rest := read_at - time.monotonic()) > 0:
                await anyio.sleep(rest)
            size = await self._consume(self._pipe_chunks(relay))
            read_at = time.monotonic() + (_GATHER if size < 1 << 16 else _GATHER / 25)

    async def follow_files(self) -> None:
        discover_at = 0.0
        while True:
            began = time.monotonic()
            if began >= discover_at:
                self._tail.discover()
                discover_at = began + min((time.monotonic() - began) / _DISCOVERY_SHARE, 60)
            began = time.monotonic()
            size = await self._consume(self._file_chunks())
            self._copies.sort()
            rest = (
                _GATHER if self.is_urgent or size > 1 << 20 else _SWEEP_EVERY if self._tail.has_files else 1
            )
            await anyio.sleep(
                rest if size > 1 << 20 else min(max((time.monotonic() - began) / _SWEEP_SHARE, rest), 10)
            )

    async def add_last_line(self, relay: Relay, line: bytes) -> None:
        await anyio.sleep(_GATHER)
        await self._consume(self._pipe_chunks(relay), _LAST_SWEEP)
        self._read("stderr", line, self._origin)

    async def catch_up(self, relay: Relay) -> None:
        """Reads all that has been written, as is due before a verdict."""
        await self._consume(self._pipe_chunks(relay), _LAST_SWEEP)
        self.read_other_nodes()
        self._tail.discover()
        await self._consume(self._file_chunks(), _LAST_SWEEP)
        self._copies.sort(at_once=True)
