#!/bin/bash
# One node. Submit with: sbatch --exclude="$(guarded-run nodes --exclude)" slurm.sbatch
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=200G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

# --resumable says that train.py continues from its newest checkpoint when it is run again.
# If its ranks also save on a signal, add: --checkpoint-signal USR1
# With exec, the guard gets Slurm's signals first hand.
exec guarded-run --resumable -- torchrun --standalone --nproc-per-node 4 train.py
