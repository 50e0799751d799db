#!/bin/bash
# The guard runs in a container that has no scontrol, so this script makes the requeue.
#SBATCH --job-name=train
#SBATCH --nodes=1
#SBATCH --ntasks-per-node=1
#SBATCH --gpus-per-node=4
#SBATCH --cpus-per-task=32
#SBATCH --mem=200G
#SBATCH --time=04:00:00
#SBATCH --requeue
#SBATCH --open-mode=append

# In an array, one task's SLURM_JOB_ID means the whole array.
job=${SLURM_ARRAY_JOB_ID:+${SLURM_ARRAY_JOB_ID}_$SLURM_ARRAY_TASK_ID}
job=${job:-$SLURM_JOB_ID}

# Slurm sets this by itself from 23.02 on.
export SLURM_JOB_END_TIME=${SLURM_JOB_END_TIME:-$(SLURM_TIME_FORMAT=%s squeue -h -j "$job" -o %e)}

apptainer exec --nv train.sif guarded-run --resumable -- torchrun --standalone --nproc-per-node 4 train.py
code=$?

# Without "Incomplete", this would revive a job that has just been cancelled.
if ((code == 75)); then scontrol requeue Incomplete "$job"; fi
exit "$code"
