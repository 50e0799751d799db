"""Which scheduler runs this process."""

import os
from collections.abc import Mapping

from guarded_run.schedulers.local import Local
from guarded_run.schedulers.protocol import Scheduler
from guarded_run.schedulers.submitit_local import RESTARTS_VARIABLE, SubmititLocal


def detect(environ: Mapping[str, str]) -> Scheduler:
    """A job inherits its submitter's variables, but not the files on the submitter's node."""
    slurm_id = environ.get("SLURM_JOB_ID")
    pbs_id = environ.get("PBS_JOBID")

    if environ.get("SUBMITIT_EXECUTOR") == "local" and RESTARTS_VARIABLE in environ:
        return SubmititLocal(environ)

    if os.path.exists(environ.get("_CONDOR_JOB_AD", "")):
        from guarded_run.schedulers.condor import Condor

        return Condor(environ)

    # Some Slurm sites also set PBS_JOBID, to Slurm's own id, for the sake of old scripts.
    own_pbs_job = pbs_id != slurm_id and os.path.exists(environ.get("PBS_NODEFILE", ""))
    if pbs_id and (not slurm_id or own_pbs_job):
        from guarded_run.schedulers.pbs import Pbs

        return Pbs(environ)

    if slurm_id:
        from guarded_run.schedulers.slurm import Slurm

        return Slurm(environ)
    return Local()
