"""A small training job with checkpoints and injectable faults, for torchrun, mpirun, srun or no launcher.

    torchrun --nproc-per-node 2 train.py --out out --fault exception@12

It continues from `OUT/checkpoint.json`, and leaves its final weights in `OUT/final.json`.
"""

import argparse
import ctypes
import json
import os
import random
import signal
import sys
import threading
import time
import traceback
from pathlib import Path

WEIGHTS = 4
MESSAGES = {
    "exception": "injected failure",
    "oom": "CUDA out of memory. Tried to allocate 2.00 GiB. GPU 0 has a total capacity of 79.15 GiB",
    "ecc": "CUDA error: uncorrectable ECC error encountered",
    "host-oom": "DefaultCPUAllocator: can't allocate memory: you tried to allocate 68719476736 bytes",
}
FAULTS = [*MESSAGES, "caught-oom", "sigkill", "segfault", "linger", "stop", "lock", "pause", "mismatch"]


def parse_arguments():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--step-time", type=float, default=0.05)
    parser.add_argument("--save-every", type=int, default=5, help="0: only on USR1")
    parser.add_argument("--no-resume", action="store_true", help="start over, and overwrite the checkpoint")
    parser.add_argument("--no-torch", action="store_true", help="ranks train apart; starts in milliseconds")
    parser.add_argument("--fault", action="append", default=[], metavar="KIND@STEP", help=", ".join(FAULTS))
    parser.add_argument("--fault-rank", type=int, default=-1, help="default: the last")
    parser.add_argument("--fault-host", help="strike only on this host")
    parser.add_argument("--repeat", action="store_true", help="strike in every attempt, not just once")
    parser.add_argument("--pause", type=float, default=5, help="seconds of silent work in a 'pause'")
    return parser.parse_args()


def from_launcher(*names, default):
    return next((int(os.environ[name]) for name in names if name in os.environ), default)


def join_group(out, rank, world):
    """Gives a function that averages a list of numbers over the ranks."""
    import torch
    import torch.distributed as dist

    if "TORCHELASTIC_RUN_ID" in os.environ:
        dist.init_process_group("gloo")
    else:
        store = out.absolute() / f"store-{os.environ.get('GUARDED_RUN_TAG', 'unguarded')}"
        dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=world)

    def average(numbers):
        tensor = torch.tensor(numbers, dtype=torch.float64)
        dist.all_reduce(tensor)
        return (tensor / world).tolist()

    return average


def strike(kind, arguments):
    if kind in MESSAGES:
        raise RuntimeError(MESSAGES[kind])
    if kind == "caught-oom":
        try:
            raise RuntimeError(MESSAGES["oom"])
        except RuntimeError:
            traceback.print_exc()
    elif kind == "linger":
        threading.Thread(target=threading.Event().wait).start()
        raise RuntimeError(MESSAGES["exception"])
    elif kind == "segfault":
        ctypes.string_at(0)
    elif kind == "lock":
        lock = threading.Lock()
        lock.acquire()
        lock.acquire()
    elif kind == "pause":
        until, total = time.monotonic() + arguments.pause, 0
        while time.monotonic() < until:
            total += sum(range(10_000))
    elif kind == "mismatch":
        import torch
        import torch.distributed as dist

        dist.recv(torch.zeros(1), src=0)
    else:
        os.kill(os.getpid(), {"sigkill": signal.SIGKILL, "stop": signal.SIGSTOP}[kind])


def strike_if_due(step, arguments):
    for fault in arguments.fault:
        kind, _, at = fault.partition("@")
        struck = arguments.out / f"struck-{fault}"
        if int(at) == step and (arguments.repeat or not struck.exists()):
            struck.write_text(str(time.time()))
            strike(kind, arguments)


def save(path, step, weights):
    partial = path.with_suffix(".tmp")
    partial.write_text(json.dumps({"step": step, "weights": weights}))
    partial.replace(path)


def say(line):
    sys.stdout.write(line + "\n")  # one write, so that ranks do not split each other's lines
    sys.stdout.flush()


def main():
    arguments = parse_arguments()
    arguments.out.mkdir(parents=True, exist_ok=True)
    rank = from_launcher("RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID", default=0)
    world = from_launcher("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS", default=1)
    asked_to_save = threading.Event()
    signal.signal(signal.SIGUSR1, lambda *_: asked_to_save.set())
    average = list if arguments.no_torch else join_group(arguments.out, rank, world)
    is_faulty = rank == arguments.fault_rank % world and arguments.fault_host in (None, os.uname().nodename)

    checkpoint = arguments.out / "checkpoint.json"
    state = {"step": 0, "weights": [0.0] * WEIGHTS}
    if checkpoint.exists() and not arguments.no_resume:
        state = json.loads(checkpoint.read_text())
        if rank == 0:
            say(f"Resuming from checkpoint at step {state['step']}")
    weights = state["weights"]
    if is_faulty:
        strike_if_due(0, arguments)

    for step in range(state["step"] + 1, arguments.steps + 1):
        if is_faulty:
            strike_if_due(step, arguments)
        data = random.Random(step * 1000 + rank)
        inputs = [data.uniform(-1, 1) for _ in weights]
        error = sum((weight - 1) * value for weight, value in zip(weights, inputs, strict=True))
        *gradient, loss = average([*(error * value for value in inputs), error**2])
        weights = [weight - 0.05 * slope for weight, slope in zip(weights, gradient, strict=True)]
        time.sleep(arguments.step_time)
        if rank == 0:
            say(f"step {step}/{arguments.steps} loss {loss:.4f}")
            if asked_to_save.is_set() or (arguments.save_every and step % arguments.save_every == 0):
                asked_to_save.clear()
                save(checkpoint, step, weights)
                say(f"Saved checkpoint at step {step} to {checkpoint}")
    if rank == 0:
        save(arguments.out / "final.json", arguments.steps, weights)
    if not arguments.no_torch:
        import torch.distributed as dist

        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
