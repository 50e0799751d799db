"""A training loop in which one rank, at one step, hangs or does something slow but healthy.

    torchrun --nproc-per-node 2 pauses.py lock
    mpirun -n 2 python pauses.py --backend mpi evaluation download --seconds 60

Several scenes are played one after the other. Only the first attempt plays them.
The time at which each began is written to `began-SCENE`.
"""

import argparse
import asyncio
import concurrent.futures
import fcntl
import hashlib
import itertools
import multiprocessing
import os
import queue
import signal
import socket
import subprocess
import sys
import threading
import time
import traceback
import urllib.request
from pathlib import Path

HANGS, HEALTHY = {}, {}


def scene(kind):
    def register(function):
        kind[function.__name__.replace("_", "-").rstrip("-")] = function
        return function

    return register


def chatter():
    with open("telemetry.log", "a", buffering=1) as log:
        for beat in itertools.count():
            print(f"[telemetry] heartbeat {beat} uptime {beat / 20:.2f}s", flush=True)
            log.write(f"{beat} {Path('/proc/loadavg').read_text()}")
            time.sleep(0.05)


@scene(HANGS)
def lock(job):
    held = threading.Lock()
    held.acquire()
    with held:
        pass


@scene(HANGS)
def lock_with_chatter(job):
    threading.Thread(target=chatter, daemon=True).start()
    lock(job)


@scene(HANGS)
def polled_queue(job):
    empty = queue.Queue()
    while True:
        try:
            return empty.get(timeout=0.1)
        except queue.Empty:
            continue


@scene(HANGS)
def semaphore(job):
    multiprocessing.Semaphore(0).acquire()


@scene(HANGS)
def file_lock(job):
    with open("lockfile", "w") as first, open("lockfile", "w") as second:
        fcntl.flock(first, fcntl.LOCK_EX)
        fcntl.flock(second, fcntl.LOCK_EX)


@scene(HANGS)
def pipe(job):
    os.read(os.pipe()[0], 1)


@scene(HANGS)
def future(job):
    concurrent.futures.ThreadPoolExecutor().submit(lock, job).result()


@scene(HANGS)
def spin(job):
    threading.Thread(target=chatter, daemon=True).start()
    flag = threading.Event()
    while not flag.is_set():
        pass


@scene(HANGS)
def polled_file(job):
    while not os.path.exists("never"):
        print("waiting for the file")
        time.sleep(0.05)


@scene(HANGS)
def silent_server(job):
    with socket.create_server(("127.0.0.1", 0)) as server:
        socket.create_connection(server.getsockname()).recv(1)


@scene(HANGS)
def sleep(job):
    time.sleep(job.seconds)


@scene(HANGS)
def loader(job):
    import torch

    class Stuck(torch.utils.data.Dataset):
        def __len__(self):
            return 4

        def __getitem__(self, index):
            lock(job)

    next(iter(torch.utils.data.DataLoader(Stuck(), num_workers=2)))


@scene(HANGS)
def linger(job):
    threading.Thread(target=chatter).start()
    raise RuntimeError("injected failure")


@scene(HANGS)
def raise_(job):
    raise RuntimeError("injected failure")


@scene(HANGS)
def leave(job):
    sys.exit(0)


@scene(HANGS)
def stop(job):
    os.kill(os.getpid(), signal.SIGSTOP)


@scene(HANGS)
def mismatch(job):
    job.group.receive()


@scene(HEALTHY)
def evaluation(job):
    until, correct = time.monotonic() + job.seconds, 0
    while time.monotonic() < until:
        correct += sum(range(2000)) % 7 + 1
        time.sleep(0.02)


@scene(HEALTHY)
def evaluation_in_a_thread(job):
    worker = threading.Thread(target=evaluation, args=(job,))
    worker.start()
    worker.join()


@scene(HEALTHY)
def matrix_loop(job):
    import numpy

    matrix, until = numpy.ones((100, 100)), time.monotonic() + job.seconds
    while time.monotonic() < until:
        matrix @ matrix


@scene(HEALTHY)
def checkpoint(job):
    # A writer whose own variables stand still: only the file shows the work.
    writer = f"import os, time\nfor _ in range({job.seconds} * 2): os.write(out, bytes(500)); time.sleep(0.5)"
    with open("model.pt", "wb") as file:
        exec(writer, {"out": file.fileno()})


@scene(HEALTHY)
def download(job):
    urllib.request.urlopen(f"{job.url}/{job.seconds}").read()


@scene(HEALTHY)
def download_in_a_thread(job):
    done = threading.Event()
    threading.Thread(target=lambda: (download(job), done.set())).start()
    done.wait()


@scene(HEALTHY)
def compiler(job):
    until = time.monotonic() + job.seconds
    source = "".join(f"int f{number}(int x) {{ return x * {number} % 7; }}\n" for number in range(3000))
    while time.monotonic() < until:
        subprocess.run(["gcc", "-O2", "-S", "-o", os.devnull, "-xc", "-"], input=source.encode(), check=True)


@scene(HEALTHY)
def native_call(job):
    began = time.monotonic()
    hashlib.pbkdf2_hmac("sha256", b"", b"", 500_000)
    hashlib.pbkdf2_hmac("sha256", b"", b"", int(500_000 * job.seconds / (time.monotonic() - began)))


@scene(HEALTHY)
def caught_error(job):
    try:
        raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
    except RuntimeError:
        traceback.print_exc()
    evaluation(job)


@scene(HEALTHY)
def coroutines(job):
    async def requests():
        for _ in range(job.seconds * 5):
            await asyncio.sleep(0.2)

    asyncio.run(requests())


@scene(HEALTHY)
def debugger(job):
    import pdb

    keyboard, typist = os.pipe()
    threading.Timer(job.seconds, os.write, (typist, b"continue\n")).start()
    with open(keyboard) as keys:
        pdb.Pdb(stdin=keys, stdout=sys.stdout).set_trace()
        print("the debugger has let go")


class Gloo:
    """Ranks meet in DDP's backward pass."""

    def __init__(self, rank=None, world_size=None):
        import torch
        import torch.distributed as dist

        store = {
            "init_method": f"file://{os.getcwd()}/store-{os.getppid()}",
            "rank": rank,
            "world_size": world_size,
        }
        dist.init_process_group("gloo", **({} if rank is None else store))
        self.torch, self.dist, self.rank = torch, dist, dist.get_rank()
        self.model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))

    def step(self):
        self.model(self.torch.ones(4)).sum().backward()

    def receive(self):
        self.dist.recv(self.torch.zeros(1), src=0)

    def close(self):
        self.dist.destroy_process_group()


class Mpi:
    def __init__(self):
        from mpi4py import MPI

        self.comm, self.rank = MPI.COMM_WORLD, MPI.COMM_WORLD.rank

    def step(self):
        self.comm.allreduce(1)

    def receive(self):
        self.comm.recv(source=0)

    def close(self):
        pass


class Alone:
    rank = 0

    def step(self):
        pass

    close = step


def play(name, job):
    if os.environ.get("GUARDED_RUN_ATTEMPT", "1") == "1" and job.group.rank in job.ranks:
        Path(f"began-{name}").write_text(str(time.time()))
        (HANGS | HEALTHY)[name](job)


def train(rank, job):
    backends = {"gloo": Gloo, "mpi": Mpi, "none": Alone}
    job.group = Gloo(rank, job.spawn) if job.spawn else backends[job.backend]()
    due = {job.at + 5 * index: name for index, name in enumerate(job.scenes)}
    steps = job.at + 5 * len(job.scenes) + 1
    for step in range(1, steps + 1):
        if step in due:
            play(due[step], job)
        job.group.step()
        time.sleep(job.step_time)
        if job.group.rank == 0 and not job.quiet:
            print(f"step {step}/{steps} loss {1 / step:.4f}", flush=True)
    job.group.close()
    if job.finish_alone and job.group.rank == 0:
        time.sleep(job.seconds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("scenes", nargs="*", metavar="SCENE", help=", ".join(HANGS | HEALTHY))
    parser.add_argument("--backend", choices=["gloo", "mpi", "none"], default="gloo")
    parser.add_argument("--spawn", type=int, metavar="N", help="start N ranks with torch's mp.spawn")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1], help="those that play the scenes")
    parser.add_argument("--at", type=int, default=8, help="the step of the first scene")
    parser.add_argument("--seconds", type=int, default=100_000, help="of each scene that ends by itself")
    parser.add_argument("--step-time", type=float, default=0.1)
    parser.add_argument("--url", help="of a server that takes N seconds to answer URL/N")
    parser.add_argument("--quiet", action="store_true")
    parser.add_argument("--finish-alone", action="store_true", help="rank 0 stays on after the others")
    job = parser.parse_args()
    if job.spawn:
        import torch.multiprocessing

        torch.multiprocessing.spawn(train, (job,), job.spawn)
    else:
        train(None, job)


if __name__ == "__main__":
    main()
