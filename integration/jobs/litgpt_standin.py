"""Fails as litgpt does under mpirun with more ranks on a node than `--devices`, and else trains a little.

The surplus ranks raise, and then wait in MPI_Finalize for the others, which wait for them. None exits.
"""

import argparse
import os
import sys
import time
import traceback

from mpi4py import MPI


class Strategy:
    def __init__(self, devices):
        self.parallel_devices = list(range(devices))
        self.local_rank = int(os.environ["OMPI_COMM_WORLD_LOCAL_RANK"])

    def root_device(self):
        return self.parallel_devices[self.local_rank]


def print_with_rank(*error):
    lines = "".join(traceback.format_exception(*error)).splitlines()
    sys.stderr.write("".join(f"[rank{MPI.COMM_WORLD.rank}]: {line}\n" for line in lines))


sys.excepthook = print_with_rank
parser = argparse.ArgumentParser()
parser.add_argument("--devices", type=int)
Strategy(parser.parse_known_args()[0].devices).root_device()
everybody = MPI.COMM_WORLD.Ibarrier()
while not everybody.Test():
    time.sleep(0.1)
for step in range(1, 6):
    if MPI.COMM_WORLD.rank == 0:
        print(f"Epoch 1 | iter {step} step {step} | loss train: 1.{9 - step}00, val: n/a", flush=True)
