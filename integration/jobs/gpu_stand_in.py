"""Behaves as a GPU job does when it has too many ranks, or hangs in its first collective. It needs no GPU.

The messages are those of PyTorch and NCCL; the GPUs are make-believe.
"""

import argparse
import os
import sys
import time


def say(line):
    sys.stdout.write(line + "\n")
    sys.stdout.flush()


def from_launcher(*names):
    return next(int(os.environ[name]) for name in names if name in os.environ)


def wait_for_ever(peer):
    """Under torchrun, in a real Gloo call that no rank answers."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        import torch
        import torch.distributed as dist

        dist.init_process_group("gloo")
        dist.recv(torch.zeros(1), src=peer)
    time.sleep(3600)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int)
    parser.add_argument("--num_nodes", type=int)
    parser.add_argument("--access_token")
    parser.add_argument("--installed", type=int, default=2, help="how many GPUs the node has")
    parser.add_argument("--link", choices=["good", "blocked-pcie", "nvlink", "dead"], default="good")
    options = parser.parse_args()
    rank = from_launcher("LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_RANK", "MPI_LOCALRANKID", "SLURM_LOCALID")
    world = from_launcher("WORLD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")
    if rank >= options.installed:
        raise RuntimeError("CUDA error: invalid device ordinal")

    uses_p2p = os.environ.get("NCCL_P2P_DISABLE") != "1"
    nccl = f"node1:{os.getpid()}:{os.getpid()} [{rank}] NCCL INFO"
    peer, path = (rank + 1) % world, "P2P/CUMEM" if uses_p2p else "SHM/direct"
    say(f"{nccl} comm 0x5f3b80 rank {rank} nRanks {world} nNodes 1 localRanks {world} localRank {rank}")
    if options.link == "nvlink":
        say(f"{nccl} Pattern 4, crossNic 0, nChannels 12, bw 20.000000/20.000000, type NVL/PIX")
    say(f"{nccl} Channel 00/0 : {rank}[{rank}] -> {peer}[{peer}] via {path}")
    say(f"{nccl} comm 0x5f3b80 rank {rank} nranks {world} cudaDev {rank} busId d1000 - Init COMPLETE")

    is_first = os.environ.get("GUARDED_RUN_ATTEMPT") == "1"
    hangs = {"blocked-pcie": uses_p2p, "nvlink": is_first, "dead": True}.get(options.link, False)
    if hangs or world > options.installed * (options.num_nodes or 1):
        wait_for_ever(peer)
    for step in range(1, 6):
        time.sleep(0.05)
        if rank == 0:
            say(f"step {step}/5 loss {1 / step:.3f} on {world} ranks")


if __name__ == "__main__":
    main()
