#!/bin/bash
# Several nodes. Submit with: sbatch --exclude="$(guarded-run nodes --exclude)" slurm-nodes.sbatch
#SBATCH --job-name=train
#SBATCH --nodes=4
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=200G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append
set -euo pipefail

export SRUN_CPUS_PER_TASK=$SLURM_CPUS_PER_TASK # srun does not inherit it in Slurm 22.05 and 23.02

# The job script runs on the first node, so its name is the rendezvous address.
# --resumable says that train.py continues from its newest checkpoint when it is run again.
# With exec, the guard gets Slurm's signals first hand.
exec guarded-run --resumable -- srun --kill-on-bad-exit=1 \
    torchrun --nnodes "$SLURM_JOB_NUM_NODES" --nproc-per-node 4 \
    --rdzv-backend c10d --rdzv-id "$SLURM_JOB_ID" --rdzv-endpoint "$(hostname):29500" \
    train.py
