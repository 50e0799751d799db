"""The chaos soak: seeded faults in the job, the guard and the scheduler. Needs root, Slurm and gcc.

    python -m integration.soak                      200 runs, from seed 0
    python -m integration.soak --seed 57 --runs 1   one of them again

The folder of a run with a finding is kept.
"""

import argparse
import json
import queue
import shutil
import subprocess
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

from integration.slurm_support import Lab
from integration.soak.invariants import violations
from integration.soak.scenarios import STEPS, draw
from integration.soak.trial import HERE, LAUNCHERS, Trial
from tests.support import Workplace


def undisturbed_weights(folder, launcher):
    Workplace(folder).call(
        [*LAUNCHERS[launcher], "--out", launcher, f"--steps={STEPS}", "--step-time=0"], check=True
    )
    return json.loads((folder / launcher / "final.json").read_text())["weights"]


def soak(scenarios, workers, port):
    """Gives the number of runs with a finding."""
    top = Path(tempfile.mkdtemp(prefix="soak-"))
    top.chmod(0o755)  # for munge
    disks, tally = queue.Queue(), Counter()

    def play(scenario):
        folder, disk = top / str(scenario.seed), disks.get()
        folder.mkdir()
        trial = Trial(scenario, folder, disk, lab)
        try:
            trial.play()
            found = violations(trial, weights[scenario.launcher.startswith("gloo")])
        finally:
            trial.close()
            disks.put(disk)
        tally.update(finished=(folder / "out/final.json").exists(), guards=len(trial.lines("guard.pid")))
        if found:
            print(f"{folder}: {scenario}", *found, sep="\n    ", flush=True)
        else:
            shutil.rmtree(folder)
        return bool(found)

    began = time.monotonic()
    subprocess.run(["gcc", "-shared", "-fPIC", "-o", top / "clock.so", HERE / "clock.c"], check=True)
    with ExitStack() as stack:
        for number in range(workers):  # before the lab starts, whose nodes see no later mount
            disk = top / f"disk-{number}"
            disk.mkdir()
            subprocess.run(["mount", "-t", "tmpfs", "-o", "size=4m", "tmpfs", disk], check=True)
            stack.callback(subprocess.run, ["umount", "--lazy", disk])
            disks.put(disk)
        lab = Lab(top / "lab", port, top)
        if any(scenario.slurm for scenario in scenarios):
            stack.callback(lab.down)
            lab.up()
        kinds = {scenario.launcher.startswith("gloo") for scenario in scenarios}
        weights = {gloo: undisturbed_weights(top, "gloo-mpirun" if gloo else "python") for gloo in kinds}
        pool = ThreadPoolExecutor(workers)
        stack.callback(pool.shutdown, cancel_futures=True)
        failed = sum(pool.map(play, scenarios))
    print(
        f"{len(scenarios)} runs in {time.monotonic() - began:.0f} s: {failed} with a finding; "
        f"{tally['guards']} guards were started, and {tally['finished']} jobs trained to the end"
    )
    if not failed:
        shutil.rmtree(top)
    return failed


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--runs", type=int, default=200, help="for each --seed")
    parser.add_argument("--seed", type=int, nargs="+", default=[0], help="of the first run")
    parser.add_argument("--workers", type=int, default=12)
    parser.add_argument("--port", type=int, default=17100, help="the first of five, for a private Slurm")
    arguments = parser.parse_args()
    seeds = [first + number for first in arguments.seed for number in range(arguments.runs)]
    sys.exit(bool(soak([draw(seed) for seed in seeds], arguments.workers, arguments.port)))
