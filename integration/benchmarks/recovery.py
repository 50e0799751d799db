"""Time lost to faults, and healthy pauses killed, under the guard and its peers."""

import os
import random
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from integration.benchmarks.tools import holds, start, table, workplace
from tests.support import GUARD

CRASHES = {"exception": "Exception", "sigkill": "SIGKILL"}
HANGS = {
    "linger": "Exception, and the process lingers",
    "stop": "A rank is stopped",
    "block": "A rank blocks on a queue",
    "deadlock": "Ranks wait in different collectives",
}
PAUSES = ["evaluate", "save", "build"]
CUT_OFF = 45
NCCL_LIMIT = 600.0  # what a peer that was cut off is charged; gloo's own default is 1,800 s
TUNED, DEFAULT, TORCHRUN = "guard, `--idle-limit 2s`", "guard", "`torchrun --max-restarts`"
FT, FT_10, FT_2 = "`ft_launcher`", "`ft_launcher`, heartbeats, 10 s", "`ft_launcher`, heartbeats, 2 s"


def contenders(ft_launcher):
    """Each one's command, and the scenes in which it only waits, which are played side by side."""
    ranks, job = ["--standalone", "--nproc-per-node=2"], Path(__file__).with_name("ddp_job.py")
    guard, again = [GUARD, "--max-restarts=30"], "--max-restarts=30"
    ft = [ft_launcher, *ranks, again, "--monitor-interval=0.1", "--ft-enable-nic-monitor=false"]
    beats = ["--ft-workload-check-interval=0.25", job, "--heartbeats"]
    unshared = ["env", "TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1"]  # or most of torchrun's restarts fail
    return {
        TUNED: ([*guard, "--idle-limit=2s", "--", "torchrun", *ranks, job], []),
        FT_10: ([*ft, "--ft-rank-heartbeat-timeout=10", *beats], []),
        FT_2: ([*ft, "--ft-rank-heartbeat-timeout=2", *beats], []),
        DEFAULT: ([*guard, "--", "torchrun", *ranks, job], ["block", *PAUSES]),
        TORCHRUN: ([*unshared, "torchrun", *ranks, again, job], [*HANGS, *PAUSES]),
        FT: ([*ft, "--ignore-missing-fault-tol-cfg", job], [*HANGS, *PAUSES]),
    }


def play(argv, scenes, patience):
    """Gives (scene, seconds from its start to the next step). A pause costs nothing unless it is killed."""
    with workplace() as work, open(work.path / "console", "w+") as console:
        timeline = work.path / "timeline"
        timeline.touch()
        process = start(work, [*argv, *scenes], stdout=console, stderr=console)
        while process.poll() is None:
            status = os.stat(timeline)
            if time.time() - status.st_mtime > (patience if status.st_size else 300):
                work.close()
            time.sleep(0.5)
        rows = [(float(at), event) for at, event in map(str.split, timeline.read_text().splitlines())]
        losses = []
        for index, (began, scene) in enumerate(rows):
            if scene in scenes:
                ended = next((at for at, event in rows[index:] if event == "step"), began + NCCL_LIMIT)
                was_spared = scene in PAUSES and [event for _, event in rows[index + 1 : index + 2]] == [
                    "step"
                ]
                losses.append((scene, 0.0 if was_spared else round(ended - began, 3)))
        is_whole = len(losses) == len(scenes) and process.returncode in (0, -9)
        assert is_whole, f"{argv}: {losses}\n{(work.path / 'console').read_text()[-4000:]}"
        return losses


def recovery(options):
    field = contenders(options.ft_launcher)
    losses = {name: [] for name in field}
    for repeat in range(options.repeats):
        mix = [*CRASHES, *CRASHES, *HANGS, *PAUSES]
        random.Random(options.seed + repeat).shuffle(mix)
        with ThreadPoolExecutor(20) as pool:
            waits = [
                (name, pool.submit(play, argv, scenes, 300 if name == DEFAULT else CUT_OFF))
                for name, (argv, waited) in field.items()
                for scenes in [*([scene] for scene in waited if scene in HANGS), PAUSES] * bool(waited)
            ]
        for name, wait in waits:
            losses[name] += wait.result()
        for name, (argv, waited) in field.items():
            losses[name] += play(argv, [scene for scene in mix if scene not in waited], 300)

    def lost(name, *scenes):
        return statistics.median(seconds for scene, seconds in losses[name] if scene in scenes)

    def cell(name, scene):
        return f"hangs ({NCCL_LIMIT:.0f})" if lost(name, scene) == NCCL_LIMIT else f"{lost(name, scene):.1f}"

    total = {name: sum(seconds for _, seconds in losses[name]) / options.repeats for name in field}
    killed = {name: sum(scene in PAUSES and lost > 0 for scene, lost in losses[name]) for name in field}
    figures = table(
        ["Seconds lost", *field],
        *([label, *(cell(name, scene) for name in field)] for scene, label in (CRASHES | HANGS).items()),
        [
            "**Healthy pauses killed**",
            *(f"{killed[name]} of {len(PAUSES) * options.repeats}" for name in field),
        ],
        ["The whole mix", *(f"{total[name]:.0f}" for name in field)],
    )

    def target(label, ratios, most, also=True):
        span = " to ".join(dict.fromkeys(f"{ratio:.2f}" for ratio in (min(ratios), max(ratios))))
        return [label, span, f"at most {most}", holds(max(ratios) <= most and also)]

    def hangs(ours, *peers, scenes=HANGS):
        return [lost(ours, scene) / min(lost(peer, scene) for peer in peers) for scene in scenes]

    def whole(ours, *peers):
        return [total[ours] / min(total[peer] for peer in peers)], 0.5, not killed[ours]

    alone = [scene for scene in HANGS if scene != "deadlock"]
    targets = table(
        ["The guard's loss over the peer's", "Ratio", "Target", "Holds"],
        target("One rank hangs: tuned, against heartbeats at 10 s", hangs(TUNED, FT_10, scenes=alone), 0.5),
        target("A deadlock: the same", hangs(TUNED, FT_10, scenes=["deadlock"]), 0.5),
        target("Hangs: defaults, against the best default", hangs(DEFAULT, TORCHRUN, FT), 0.5),
        target("Crashes, against `torchrun`", [lost(DEFAULT, *CRASHES) / lost(TORCHRUN, *CRASHES)], 1),
        target("The mix: tuned, against the best peer", *whole(TUNED, FT_10, FT_2, TORCHRUN, FT)),
        target("The mix: defaults, against the best peer with no false kill", *whole(DEFAULT, TORCHRUN, FT)),
    )
    return f"{figures}\n\n{targets}"
