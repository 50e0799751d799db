import pytest

from guarded_run.schedulers.detect import detect


@pytest.mark.parametrize(
    ("environ", "name"),
    [
        ({}, "local"),
        ({"SLURM_CONF": "/etc/slurm/slurm.conf"}, "local"),
        ({"SLURM_JOB_ID": "7"}, "slurm"),
        ({"SLURM_JOB_ID": "7", "PBS_JOBID": "7", "PBS_NODEFILE": __file__}, "slurm"),
        ({"SLURM_JOB_ID": "7", "PBS_JOBID": "3.server", "PBS_NODEFILE": "/on/another/node"}, "slurm"),
        ({"SLURM_JOB_ID": "7", "_CONDOR_JOB_AD": "/on/another/node"}, "slurm"),
        ({"SLURM_JOB_ID": "7", "PBS_JOBID": "3.server", "PBS_NODEFILE": __file__}, "pbs"),
    ],
)
def test_the_innermost_scheduler_is_found(environ, name):
    assert detect(environ).name == name
