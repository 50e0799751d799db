"""Checks on real GPUs what the tests can only fake. It takes about five minutes.

python integration/gpu_check.py
"""

import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist

from guarded_run.probing import gpus

SECONDS = 20
# The cause that each scene must end with, and the GPUs that it needs.
SCENES = {
    "train": ("none", 1),
    "spin": ("none", 1),
    "oom": ("gpu-oom", 1),
    "assert": ("cuda-error", 1),
    "mismatch": ("stall", 2),
}


def play(scene):
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]))
    dist.init_process_group("nccl")
    model, batch = torch.nn.Linear(4096, 4096).cuda(), torch.ones(512, 4096, device="cuda")
    for step in range(1, 6):
        dist.all_reduce(model(batch).detach())
        print(f"step {step}/9 loss 1.0", flush=True)
    Path("began").touch()
    until = time.monotonic() + SECONDS
    if scene == "oom":
        torch.empty(1 << 40, device="cuda")
    elif scene == "assert":
        batch[torch.tensor([9999], device="cuda")].sum().item()
    elif scene == "mismatch" and dist.get_rank() == 0:
        dist.all_reduce(batch)
    elif scene == "mismatch":
        dist.recv(batch, src=0)
    elif scene == "spin":
        torch.cuda._sleep(SECONDS * 1_500_000_000)
    while scene == "train" and time.monotonic() < until:
        model(batch).sum().backward()
    torch.cuda.synchronize()
    dist.destroy_process_group()


def check(scene, expected, ranks):
    with tempfile.TemporaryDirectory() as folder:
        guard = [
            sys.executable,
            "-m",
            "guarded_run",
            "--run-dir=run",
            "--max-restarts=0",
            "--idle-limit=2s",
            "--",
        ]
        job = ["torchrun", "--standalone", f"--nproc-per-node={ranks}", Path(__file__).absolute(), scene]
        running, readings = subprocess.Popen([*guard, *job], cwd=folder, stdout=subprocess.DEVNULL), []
        while running.poll() is None:
            if Path(folder, "began").exists():
                readings += [
                    (gpu.busy_percent, gpu.memory_percent) for gpu in gpus.readings(since=time.time()) or ()
                ][:1]
            time.sleep(2)
        cause = json.loads(Path(folder, "run", "summary.json").read_text())["attempts"][0]["cause"]
    print(f"{scene}: {cause}, expected {expected}; GPU 0's busy and memory percentages: {readings}")
    return cause == expected


if __name__ == "__main__":
    if sys.argv[1:]:
        play(sys.argv[1])
    elif count := torch.cuda.device_count():
        passed = [check(scene, *needs) for scene, needs in SCENES.items() if needs[1] <= count]
        sys.exit(not all(passed))
    else:
        sys.exit("PyTorch sees no GPU")
