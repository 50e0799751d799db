#!/bin/bash
# The executable of condor-job.sub. It runs again after each checkpoint exit, in the same sandbox.
set -euo pipefail
export PATH=$PWD/environment/bin:/usr/bin:/bin HOME=$PWD

# HTCondor holds a job if a folder that is listed for transfer is missing.
mkdir -p checkpoints guarded-runs
[[ -d environment ]] || tar -xzf environment.tar.gz

# With exec, HTCondor's TERM reaches the guard, and the guard's exit code reaches HTCondor.
# Keep --resumable only if train.py continues from its own checkpoint when it is run again.
exec guarded-run --resumable -- torchrun --standalone --nproc-per-node 2 train.py --output-dir checkpoints
