"""A DDP job on gloo that plays each scene once, on rank 1, and notes the time of every step and scene.

ddp_job.py [--heartbeats] SCENE...
"""

import hashlib
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import torch
import torch.distributed as dist

PAUSE = 12
STEPS_APART = 15


def exception():
    raise ValueError("sample 40961 has no label")


def sigkill():
    os.kill(os.getpid(), signal.SIGKILL)


def linger():
    threading.Thread(target=queue.Queue().get).start()
    exception()


def stop():
    os.kill(os.getpid(), signal.SIGSTOP)


def block():
    queue.Queue().get()


def deadlock():
    dist.recv(torch.zeros(1), src=0)


def for_the_pause():
    until = time.monotonic() + PAUSE
    return iter(lambda: time.monotonic() < until, False)


def evaluate():
    with torch.no_grad():
        for _ in for_the_pause():
            model.module(torch.randn(256, 64)).argmax(1)


def save():
    with open("weights.bin", "wb") as file:  # to slow storage
        for _ in for_the_pause():
            file.write(hashlib.shake_128().digest(1 << 20))
            time.sleep(0.25)


def build():
    for _ in for_the_pause():
        subprocess.run("head -c 30M /dev/urandom | gzip >/dev/null", shell=True, check=True)


def note(event):
    with open("timeline", "a") as timeline:
        timeline.write(f"{time.monotonic()} {event}\n")


scenes = [word for word in sys.argv[1:] if word != "--heartbeats"]
dist.init_process_group("gloo")
monitor = None
if "--heartbeats" in sys.argv:
    from nvidia_resiliency_ext.fault_tolerance import RankMonitorClient

    monitor = RankMonitorClient()
    monitor.init_workload_monitoring()
layers = torch.nn.Sequential(torch.nn.Linear(64, 256), torch.nn.GELU(), torch.nn.Linear(256, 10))
done = 0
if Path("state.pt").exists():
    done, weights = torch.load("state.pt")
    layers.load_state_dict(weights)
model = torch.nn.parallel.DistributedDataParallel(layers)
last = STEPS_APART * (len(scenes) + 1) - 1
if dist.get_rank() == 1:
    note("start")

for step in range(done + 1, last + 1):
    if step % STEPS_APART == 0 and dist.get_rank() == 1 and not (played := Path(f"played-{step}")).exists():
        played.touch()
        note(scene := scenes[step // STEPS_APART - 1])
        globals()[scene]()
    loss = torch.nn.functional.cross_entropy(model(torch.randn(32, 64)), torch.randint(10, (32,)))
    loss.backward()
    with torch.no_grad():
        for weight in model.parameters():
            weight -= 0.01 * weight.grad
    model.zero_grad()
    if monitor:
        monitor.send_heartbeat()
    if dist.get_rank() == 1:
        note("step")
    else:
        print(
            f"{time.strftime('%H:%M:%S')} | train | iter {step} of {last} | ce={loss.item():.3f}", flush=True
        )
        torch.save((step, layers.state_dict()), "state.tmp")
        os.replace("state.tmp", "state.pt")
    time.sleep(0.05)
dist.destroy_process_group()
