"""What happens in one run of the soak. The seed decides all of it, but for the machine's own timing."""

import random
from dataclasses import dataclass

STEPS = 80
HANGS = ("lock", "stop", "linger")
HEALTHY = ("pause", "caught-oom")
CRASHES = ("exception", "sigkill", "segfault")


@dataclass
class Blow:
    kind: str  # a method of Trial
    after: str  # a glob in the job's folder: it falls once that exists, ...
    delay: float  # ... and this much later


@dataclass
class Scenario:
    seed: int
    launcher: str  # python, mpirun (ranks train apart), gloo-torchrun or gloo-mpirun
    faults: list[str]  # for train.py
    blows: list[Blow]
    slurm: str | None  # how scontrol behaves
    console: str  # file, pipe, terminal or nohup
    resumes: bool  # if not, a second attempt would overwrite the checkpoint
    walltime: bool

    def has(self, *kinds):
        named = [blow.kind for blow in self.blows] + [fault.partition("@")[0] for fault in self.faults]
        return sum(kind in kinds for kind in named)


def draw(seed):
    chance = random.Random(seed)
    (launcher,) = chance.choices(["python", "mpirun", "gloo-torchrun", "gloo-mpirun"], [68, 20, 6, 6])
    is_gloo = launcher.startswith("gloo")
    slurm = None
    if chance.random() < 0.35:
        slurm = chance.choice(["well", "slow", "flaky", "loses-answers", "failing", "absent"])
    resumes = chance.random() < 0.88

    # A job whose only rank is stopped counts as suspended, and a last rank may take its time.
    hangs = {"python": ("lock", "linger"), "mpirun": ()}.get(launcher, HANGS * 2)
    pool = [*hangs, *HEALTHY, *CRASHES, *["ecc"] * 4 * bool(slurm)]
    kinds = dict.fromkeys(chance.choices(pool, k=chance.randint(not resumes, 2 if is_gloo else 3)))
    steps = sorted(chance.sample(range(24, STEPS - 10, 10), len(kinds)))
    faults = [f"{kind}@{step}" for kind, step in zip(kinds, steps, strict=True)]

    # The guard cannot protect a checkpoint of which it has lost every record.
    pool = ["fill_disk", "suspend", "cancel", *["kill", "kill", "kill_and_corrupt", "corrupt"] * resumes]
    pool += ["preempt"] * 2 if slurm else ["jump_clock", "close_console"] * 2
    moments = ["guard.pid", "out/checkpoint.json", "out/final.json", *(f"out/struck-{f}" for f in faults)]
    blows = [
        Blow(chance.choice(pool), after, round(chance.random() ** 2 * (0.2 if "final" in after else 3), 3))
        for after in chance.choices(moments, [3, 4, 1, *[3] * len(faults)], k=chance.randint(1, 3))
    ]
    closes = any(blow.kind == "close_console" for blow in blows)
    console = chance.choice(["pipe", "terminal", "nohup"]) if closes else "file"
    walltime = resumes and not is_gloo and chance.random() < 0.25
    return Scenario(seed, launcher, faults, blows, slurm, console, resumes, walltime)
