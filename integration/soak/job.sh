#!/bin/bash
# A user who runs the guard again when it was killed, or asks for it with exit code 75.
trap 'was_told_to_end=1' TERM
echo "${SLURM_RESTART_COUNT:-0}" >>allocations
echo "$SLURMD_NODENAME" >>nodes
[[ $SOAK_CONSOLE == nohup ]] && trap '' HUP
exec 3>&2 2>/dev/null # the shell's own "Killed" must not go to a closed pipe
while [[ -z $was_told_to_end ]]; do
    bash -c 'echo $$ >>guard.pid; export $SOAK_GUARD_VARIABLES; exec "$@"' guard "$@" 2>&3 3>&-
    code=$?
    echo $code >>exit-codes
    while [[ -e hold ]]; do sleep 0.05; done
    if ((code == 75)) && [[ $SOAK_SCONTROL == absent ]]; then
        scontrol requeue Incomplete "$SLURM_JOB_ID" && sleep 5
    fi
    ((code == 137)) || [[ $code == 75 && -z $SLURM_JOB_ID ]] || exit $code
done
