"""What one look at the job found. Counters are cumulative: the judge compares two samples."""

from typing import Literal

from msgspec import Struct

Wait = Literal[
    "running",  # on a core, or waiting for one
    "collective",
    "backward",  # blocked in autograd, which is where DDP waits for the other ranks
    "lock",
    "native-lock",  # inside a library: a lock, or a collective that we do not know
    "pipe",
    "sleep",
    "file",
    "socket",
    "child",
    "event-loop",
    "output",  # writing to a stdout or stderr that nobody reads
    "exiting",
    "stopped",
    "debugger",  # or another prompt
    "unknown",
]
# The loop around the main thread: one that only waits, or one that moves on by variables we cannot read.
LoopKind = Literal["waiting", "advancing"] | None


class Counters(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Of a rank together with its helper processes, unless the name says otherwise."""

    io_bytes: int = 0
    main_io_bytes: int = 0
    main_written: int = 0
    helper_io_bytes: int = 0
    file_bytes: int = 0  # written so far to the files that are open, logs aside
    network_bytes: int = 0
    downloaded: int = 0  # on connections that receive without being asked
    faults: int = 0  # the rank's own
    reaped_faults: int = 0  # grows whenever a child of the rank ends
    major_faults: int = 0
    main_wakes: int = 0
    main_seconds: float = 0.0  # CPU time, as are the next three
    python_thread_seconds: float = 0.0
    native_thread_seconds: float = 0.0
    helper_seconds: float = 0.0
    # On a crowded machine, being ready to run says more than CPU time does.
    threads_running: bool = False
    helpers_running: bool = False


class RankSample(Struct, frozen=True, kw_only=True, omit_defaults=True):
    pid: int
    rank: int | None = None
    host: str | None = None  # the scheduler's name for the node, if it has one
    world_size: int | None = None
    local_size: int | None = None  # ranks started on this node, if all are ours to see
    step_nodes: int = 0  # of the Slurm step that it is part of
    launched: bool = True  # False for a plain script
    wait: Wait = "unknown"
    unseen: str = ""  # why its stack says nothing
    frames: tuple[str, ...] = ()  # of the main thread, innermost first, as "function (file:line)"
    line: str = ""  # the innermost frame of the job's own code
    digest: str = ""  # of the main thread's stack and locals
    threads_digest: str = ""  # of the other threads'
    loop: LoopKind = None
    failed: bool = False  # it is exiting, with a status other than 0
    ended_cleanly: bool = False  # it is exiting, and no exception ended its program
    in_startup: bool = False
    uses_gpu: bool = False
    uses_nccl: bool = False
    lags: bool = False  # NCCL says that it has launched fewer collectives than the others
    collectives: dict[str, int] = {}  # launched in each process group, by PyTorch's flight recorder
    counters: Counters = Counters()


class GpuSample(Struct, frozen=True, kw_only=True):
    """None stands for a reading that the device refused."""

    index: int
    busy_percent: int | None = None
    memory_percent: int | None = None  # of the time, spent reading or writing its memory
    nvlink_bytes: int | None = None
    pids: tuple[int, ...] = ()


class NodeSample(Struct, frozen=True, kw_only=True, omit_defaults=True):
    host: str
    ranks: tuple[RankSample, ...] = ()
    others: Counters = Counters()  # launchers and whatever else the job runs, all as helpers
    launcher_stopped: bool = False
    gpus: tuple[GpuSample, ...] = ()  # those that the job uses
    rdma_bytes: int = 0
    cpu_seconds: float = 0.0  # what taking this sample cost


class Sample(Struct, frozen=True):
    nodes: tuple[NodeSample, ...]
    missing: tuple[str, ...] = ()  # hosts that did not answer

    def ranks(self) -> list[tuple[str, RankSample]]:
        """Each rank with its host, once, even if two probes reached it."""
        found = {(rank.host or node.host, rank.pid): rank for node in self.nodes for rank in node.ranks}
        return [(host, rank) for (host, _), rank in found.items()]
