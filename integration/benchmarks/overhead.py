"""What the guard costs: start-up, throughput, a healthy job, and very large ones. Each yields table rows."""

import json
import statistics
import time
from contextlib import ExitStack

import msgspec

from guarded_run.probing.sampler import Sampler
from integration.benchmarks.logs import CULPRIT, write_log, write_tracebacks
from integration.benchmarks.tools import core_shares, cost, holds, megabytes, start, workplace
from tests.support import GUARD, python, wait_for

TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node=1", "--no-python"]
MIXES = {"1 line in 20 a step": 0.05, "every line a step": 1}
STEPPER = """
import itertools, time
for step in itertools.count(1):
    print(f"iteration {step} | lm loss {9 / step**0.1:.4f}", flush=True)
    time.sleep(%s)
"""
COMPUTER = """
import statistics, time
times = []
for step in range(1, 201):
    began = time.perf_counter()
    loss = sum(n * n for n in range(300_000)) / step
    print(f"iteration {step} | lm loss {loss:.4g}", flush=True)
    times.append(time.perf_counter() - began)
print(statistics.mean(times), file=open("step-time", "w"))
"""
MONTH = """
import os, time
for step in range(1, 30 * 8640 + 1):
    print(f"iteration {step} | lm loss {9 / step**0.1:.4f}")
    if step % 60 == 0:
        print(f"Saved checkpoint to /ckpt/iter_{step}")
        print(f"[rank{step % 4099}]: OSError: shard {step:x} timed out")
        time.sleep(0.003)
    if step in (3 * 8640, 30 * 8640):
        open(f"day-{step // 8640}", "w")
        time.sleep(3)
"""
WRITERS = """
import itertools, os, time
os.mkdir("logs")
for turn in itertools.count():
    with open(f"logs/rank{turn % 10_000}.log", "a") as log:
        log.write(f"iteration {turn // 10_000 + 1} | lm loss 2.5\\n")
    if turn > 10_000:
        time.sleep(0.003)
    elif turn == 10_000:
        open("ready", "w")
"""
RANKS = """
import os, threading
for rank in range(%d):
    if os.fork() == 0:
        script = "import os, queue; open('up-' + os.environ['RANK'], 'w'); queue.Queue().get()"
        numbers = {"RANK": str(rank), "LOCAL_RANK": str(rank), "WORLD_SIZE": "%d"}
        os.execve(os.sys.executable, [os.sys.executable, "-c", script], os.environ | numbers)
open("tag", "w").write(os.environ["GUARDED_RUN_TAG"])
os.wait()
"""


def start_ranks(work, count):
    guard = start(work, work.argv(python(RANKS % (count, count))))
    wait_for(lambda: len(list(work.path.glob("up-*"))) == count and (work.path / "tag").exists(), 300)
    return guard


def startup(work, repeats):
    ours, theirs = (
        cost(work, [GUARD, "--", "true"], 20 * repeats),
        cost(work, [*TORCHRUN, "true"], 3 * repeats),
    )
    figure, peer = (f"{each.wall * 1000:.0f} ms ({each.cpu * 1000:.0f} of CPU)" for each in (ours, theirs))
    target = "a fifth of the peer's; aim: 120 ms"
    yield "`guarded-run -- true`", figure, f"`torchrun` {peer}", target, holds(ours.wall <= theirs.wall / 5)


def relay(work, repeats):
    def rate(wrapper, size, share):
        """From the difference between two sizes, so that start-up drops out, and less `cat`."""
        points = []
        for part in (0.1, 1):
            written = write_log(work.path / "log", size * part, share)
            spent = cost(work, [*wrapper, "log"], repeats).cpu - cost(work, ["cat", "log"]).cpu
            points.append((spent, written))
        return statistics.linear_regression(*zip(*points, strict=True)).slope

    grep = "cat $0 | tee copy | grep -cE 'Traceback|out of memory|NCCL WARN|Error|timed out' || true"
    for mix, share in MIXES.items():
        ours = rate([GUARD, "--", "cat"], 800, share)
        tee, pipe = (
            rate([*TORCHRUN, "--tee=3", "--log-dir=tee", "cat"], 200, share),
            rate(["sh", "-c", grep], 400, share),
        )
        peers = f"`torchrun --tee` {tee:.0f}; `tee` into `grep` {pipe:.0f}"
        target = "twice `torchrun --tee`; aim: 300"
        yield (
            f"Relay with scanning, {mix}",
            f"{ours:.0f} MB a CPU-second",
            peers,
            target,
            holds(ours >= 2 * tee),
        )


def explain(work, repeats):
    def explained(size, share, repeats):
        size = write_log(work.path / "log", size, share)
        with open(work.path / "log", "a") as log:
            log.write(f"[rank5]: {CULPRIT}\n")
        spent = cost(work, ["sh", "-c", f"exec {GUARD} explain --json log >verdict"], repeats)
        assert json.loads((work.path / "verdict").read_text())["cause"] == "gpu-oom"
        return size, spent

    for mix, share in MIXES.items():
        (_, tenth), (size, whole) = explained(100, share, 1), explained(1000, share, repeats)
        figure = (
            f"{size / whole.wall:.0f} MB/s ({size / whole.cpu:.0f} a CPU-second) in {whole.megabytes:.0f} MB"
        )
        is_met = size / whole.wall >= 150 and whole.megabytes < 1.2 * tenth.megabytes
        figure += f"; {tenth.megabytes:.0f} MB on a tenth"
        yield f"`explain` on 1 GB, {mix}", figure, "", "150 MB/s, constant memory", holds(is_met)
    _, small = explained(0.05, 0.5, 10 * repeats)
    yield "`explain` on 50 kB", f"{small.wall:.2f} s", "", "0.3 s", holds(small.wall < 0.3)


def step_time(work, repeats):
    def mean_step(wrapper):
        cost(work, [*wrapper, *python(COMPUTER)])
        return float((work.path / "step-time").read_text()) * 1000

    pairs = [
        (mean_step([GUARD, "--"]), mean_step(["sh", "-c", '"$@" | cat', "sh"])) for _ in range(7 * repeats)
    ]
    ours, bare = map(statistics.median, zip(*pairs, strict=True))
    spread = 100 * statistics.stdev(each for _, each in pairs) / bare
    figure, peer = (
        f"{ours:.2f} ms ({100 * (ours / bare - 1):+.1f}%)",
        f"into `cat`: {bare:.2f} ms ± {spread:.1f}%",
    )
    yield "A CPU-bound job's step", figure, peer, "within 0.5%", holds(ours < 1.005 * bare)


def quiet(work, repeats):
    paces = (0.1, 1, 5)
    with ExitStack() as stack:
        guards = [
            start(stack.enter_context(workplace()), [GUARD, "--", *python(STEPPER % pace)]) for pace in paces
        ]
        time.sleep(20)
        for pace, guard, share in zip(paces, guards, core_shares(guards, 40 * repeats), strict=True):
            figure, is_met = (
                f"{share:.2f}% of a core, {megabytes(guard):.0f} MB",
                share < 0.2 and megabytes(guard) < 60,
            )
            yield f"The guard, with a step every {pace} s", figure, "", "0.2%, 60 MB", holds(is_met)


def month(work, repeats):
    guard, sizes = start(work, work.argv(python(MONTH))), []
    for day in (3, 30):
        wait_for((work.path / f"day-{day}").exists, 300)
        time.sleep(2)
        sizes.append(megabytes(guard))
    figure = f"{sizes[0]:.0f} MB on day 3, {sizes[1]:.0f} MB on day 30"
    yield "A month's output, sped up", figure, "", "flat, 60 MB", holds(sizes[1] < min(60, 1.1 * sizes[0]))


def tracebacks(work, repeats):
    write_tracebacks(work.path / "log", 16384, 11213)
    spent = cost(work, work.argv(["sh", "-c", "cat log; touch printed; exit 1"]), exit_code=1)
    delay = time.time() - (work.path / "printed").stat().st_mtime
    screen = len((work.run_dir / "summary.md").read_text().splitlines())
    is_right = (work.causes, work.summary["attempts"][0]["rank"]) == (["gpu-oom"], 11213)
    figure = f"{'right' if is_right else 'wrong'} verdict {delay:.1f} s after the last line"
    figure += f" ({spent.wall:.1f} s in all), {spent.megabytes:.0f} MB, {screen} lines"
    is_met = is_right and delay < 5 and spent.megabytes < 200 and screen <= 60
    yield "16,384 ranks print tracebacks", figure, "", "5 s, 200 MB, one screen", holds(is_met)


def files(work, repeats):
    guard = start(work, work.argv(python(WRITERS), "--follow", "logs/*.log"))
    wait_for((work.path / "ready").exists)
    time.sleep(5)
    (share,) = core_shares([guard], 20 * repeats)
    assert work.summary["attempts"][0]["last_step"]
    figure = f"{share:.1f}% of a core, {megabytes(guard):.0f} MB"
    yield "10,000 files, 300 lines a second", figure, "", "10%", holds(share < 10)


def probes(work, repeats):
    guard = start_ranks(work, 256)
    (share,) = core_shares([guard], 30 * repeats)
    sampler, began = Sampler((work.path / "tag").read_text(), None), time.perf_counter()
    sample = sampler.sample()
    seconds = time.perf_counter() - began
    assert sum(not rank.unseen for rank in sample.ranks) == 256
    figure = f"{share:.1f}% of a core; a round in {seconds:.1f} s ({sample.cpu_seconds:.1f} of CPU, "
    figure += f"{len(msgspec.json.encode(sample)) / 1000:.0f} kB)"
    yield "256 local ranks, all waiting", figure, "", "10%, 3 s", holds(share < 10 and seconds < 3)


ROWS = [startup, relay, explain, step_time, quiet, month, tracebacks, files, probes]
