"""Run folders written without a guard, for sizes and states that no quick job reaches."""

import math
import random
import time

import msgspec

from guarded_run.causes import Cause
from guarded_run.commands.launch import Correction
from guarded_run.judging.findings import Evidence, Group
from guarded_run.summary import Attempt, Guard, Summary

ELSEWHERE = Guard("another-host", 4242, 1.0)


def attempt(number=1, start=1000.0, steps=(1, 100), *, startup=10, training=100, tail=5, **fields):
    """`tail=None` leaves it running."""
    stepped = start + startup + training
    defaults = {
        "command": ["torchrun", "--nproc-per-node", "2", "train.py"],
        "started_at": start,
        "ended_at": None if tail is None else stepped + tail,
    }
    if steps:
        defaults |= {"first_step": steps[0], "last_step": steps[1], "global_steps": True}
        defaults |= {"first_step_at": start + startup, "last_step_at": stepped}
    return Attempt(number=number, **defaults | fields)


def write_run(path, attempts=(), rows=(), **fields):
    attempts = list(attempts)
    defaults = {"guard": ELSEWHERE, "run_id": path.name, "run_dir": str(path)}
    defaults["updated_at"] = (attempts and attempts[-1].ended_at) or time.time()
    path.mkdir(parents=True, exist_ok=True)
    (path / "summary.json").write_bytes(msgspec.json.encode(Summary(attempts=attempts, **defaults | fields)))
    with (path / "events.jsonl").open("wb") as events:
        events.writelines(msgspec.json.encode(row) + b"\n" for row in rows)
    return path


def progress_rows(attempts, every=30):
    noise = random.Random(0)
    for past in attempts:
        if past.first_step_at is None:
            continue
        count = int((past.last_step_at - past.first_step_at) / every)
        for index in range(count):
            step = past.first_step + (past.last_step - past.first_step) * index // count
            row = {"time": past.first_step_at + index * every, "attempt": past.number, "step": step}
            yield {"event": "progress", **row, "loss": 2 + 8 * math.exp(-step / 4000) + noise.gauss(0, 0.05)}
            if index and index % 240 == 0:
                yield {"event": "checkpoint", **row}


def large_run(path, ranks=1024):
    """A weekend on many ranks: out of memory, a stall, the walltime, and then a faulty GPU."""
    odd = ranks * 2 // 3
    others = tuple(rank for rank in range(ranks) if rank != odd)
    frames = ("<module> (pretrain.py:412)", "train (pretrain.py:288)", "train_step (pretrain.py:201)")
    common = {"world_size": ranks, "total_steps": 50000, "job_id": "4711", "rate": 0.21, "exit_code": 1}
    start = time.time() - 260000
    oom = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 1.75 GiB."
    ecc = "RuntimeError: CUDA error: uncorrectable ECC error encountered"
    halved = ("- --micro-batch-size 4", "+ --micro-batch-size 2")
    attempts = [
        attempt(1, start, None, startup=900, training=0, cause=Cause.GPU_OOM, action="restart", **common),
        attempt(2, start + 920, (1, 9400), startup=700, training=46000, tail=130, **common),
        attempt(3, start + 47800, (8801, 16500), startup=800, training=37000, tail=200, **common),
        attempt(4, start + 150000, (16501, 31250), startup=900, training=70000, tail=4, loss=2.003, **common),
    ]
    first, second, third, last = attempts
    first.headline, first.evidence = oom, [Evidence(812, oom)]
    first.errors = [Group(ranks // 8, tuple(range(ranks // 8)), oom, (oom,))]
    first.corrections = [Correction(name="batch", reason="Halve the micro batch.", diff=halved)]
    second.cause, second.rank, second.host, second.action = Cause.STALL, odd, "gpu-085", "restart"
    second.headline = f"No step for 2m: rank {odd} waits for a lock while the others wait in a collective"
    second.stacks = [
        Group(1, (odd,), "waiting for a lock at data.py:77", (*frames, "next_batch (data.py:77)")),
        Group(ranks - 1, others, "waiting in a collective at pretrain.py:201", (*frames, "all_reduce")),
    ]
    third.cause, third.action = Cause.WALLTIME, "requeue"
    last.cause, last.rank, last.host, last.headline = Cause.GPU_HARDWARE, odd, "gpu-085", ecc
    last.action, last.reason = "stop", "no requeue is left (--max-requeues 0)"
    last.evidence = [Evidence(90210, f"[rank{odd}]: {ecc}")]
    last.advice = ["Submit it again without gpu-085.", "Report the node to your administrators."]
    last.errors = [
        Group(1, (odd,), ecc, (*frames, ecc)),
        Group(len(others[::8]), others[::8], "DistBackendError: NCCL error: remote process exited"),
    ]
    ending = {"outcome": "failed", "exit_code": 1, "scheduler": "slurm"}
    return write_run(path, attempts, progress_rows(attempts), **ending)
