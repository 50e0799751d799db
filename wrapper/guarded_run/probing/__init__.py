"""Samples of the ranks and the machine: stacks, counters, GPUs, checkpoints."""
