"""Commands and options that the Slurm tests share. These jobs are spared importing torch."""

from tests.support import TRAIN

QUICK = f"python {TRAIN} --no-torch --out out"
LONG = f"{QUICK} --steps 100000 --step-time 0.2"
# Trains until the test creates the file `enough`, so a loaded machine cannot make it end too soon.
UNTIL_ENOUGH = f"sh -c '[ -e enough ] && exec {QUICK} --steps 1; exec {LONG}'"
CGROUPS = "ProctrackType=proctrack/cgroup"
LAB_SIZE = ("--gpus-per-node=0", "--mem=100", "--cpus-per-task=1")


def causes(job):
    return [attempt["cause"] for attempt in job.summary()["attempts"]]


def let_it_finish(job):
    (job.lab.work / "enough").touch()
