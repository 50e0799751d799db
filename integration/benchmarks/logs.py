"""Generated logs, in formats that the readers were not tuned to."""

import itertools
import random

STEP = (
    "{clock} [INFO] trainer.loop: step={step} loss={real:.5f} grad_norm={other:.3f} lr={other:.2e} "
    "tokens/s={number} mem={small}GiB\n"
)
CHATTER = [
    "{clock} [INFO] data.shards: rank {small} opened s3://corpus/v7/part-{number:06}.tar ({other:.1f} MiB)\n",
    "{clock} [DEBUG] layer {small} expert load min {real:.3f} max {other:.3f}, dropped {number} tokens\n",
    "gpu{small:03}:{number}:{number} [3] NCCL INFO AllReduce: opCount {number:x} sendbuff 0x7f{number:08x} "
    "count {number} datatype 9 op 0 root 0 comm 0x55d{number:08x} [nranks=512] stream 0x1f0\n",
    "[rank{small}]: /opt/site-packages/kit/io.py:{small}: UserWarning: slow read of {other:.2f}s\n",
    '{{"ts": "{clock}", "id": "{number:x}", "reward": {real:.4f}, "text": "the answer is {small}"}}\n',
]
VICTIM = "torch.distributed.DistBackendError: NCCL error: remote process exited or there was a network error"
CULPRIT = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 3.06 GiB."


def lines(step_share, count):
    """Each step's number begins with @, for `write_log` to fill in."""
    chance = random.Random(7)
    for index in range(count):
        yield (STEP if chance.random() < step_share else chance.choice(CHATTER)).format(
            clock=f"2031-05-06 {index // 3600 % 24:02}:{index // 60 % 60:02}:{index % 60:02}",
            step=f"@{index:05}",
            real=chance.uniform(1, 3),
            other=chance.expovariate(0.2),
            number=chance.randrange(10**6),
            small=chance.randrange(512),
        )


def write_log(path, megabytes, step_share):
    block = "".join(lines(step_share, min(int(megabytes * 8000), 50_000))).encode()
    with open(path, "wb") as log:
        for number in itertools.count(1):
            log.write(block.replace(b"@", b"%d" % number))
            if log.tell() >= megabytes * 1e6:
                break
    return path.stat().st_size / 1e6


def write_tracebacks(path, ranks, culprit):
    """Every rank prints 25 frames, and the lines of 64 ranks at a time are interleaved."""
    frames = [
        (f'  File "/work/model/part{n}.py", line {n * 13}, in call{n}', f"    x = f{n}(x)") for n in range(25)
    ]
    body = ["Traceback (most recent call last):", *itertools.chain(*frames), None]
    with open(path, "w") as log:
        for first, line in itertools.product(range(0, ranks, 64), body):
            for rank in range(first, first + 64):
                log.write(f"[rank{rank}]: {line or (CULPRIT if rank == culprit else VICTIM)}\n")
