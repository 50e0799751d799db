"""Every other command and the Python API, at the usual size and at ten times that."""

from integration.benchmarks.logs import lines
from integration.benchmarks.overhead import start_ranks
from integration.benchmarks.tools import cost, table, workplace
from tests.support import GUARD, TRAIN, python
from tests.views.made_runs import attempt, progress_rows, write_run


def cases(work, scale):
    """Yields what is timed, its usual size, and its command."""
    steps = f"export OMP_NUM_THREADS=4\nsrun torchrun --nproc-per-node 2 {TRAIN} --out $SLURM_JOB_ID\n"
    (work.path / "job.sbatch").write_text(
        "#!/bin/bash\n#SBATCH --nodes=1\n#SBATCH --time=60\n" + steps * 10 * scale
    )
    yield "`check`", "a script with 10 launches", [GUARD, "check", "job.sbatch"]

    days = [
        attempt(n + 1, n * 1e5, (n * 9000 + 1, n * 9000 + 9000), training=86400) for n in range(3 * scale)
    ]
    for number in range(20 * scale):
        write_run(work.path / f"guarded-runs/{number}", days[:3], outcome="succeeded")
    yield "`status`", "20 runs", [GUARD, "status"]
    long_run = write_run(work.path / "long", days, progress_rows(days), outcome="succeeded")
    yield "`status RUN`", "3 attempts of a day", [GUARD, "status", long_run]
    yield "`report`", "3 attempts of a day", [GUARD, "report", long_run]

    text = [line.replace("@", "1") for line in lines(0.5, 9000 * scale)]
    (work.path / "trace").write_text("".join(f"{10 * index}\t{line}" for index, line in enumerate(text)))
    yield "`replay`", "a day's trace, 9,000 lines", [GUARD, "replay", "trace"]
    (work.path / "log").write_text("".join(text) * 2)
    call = "import guarded_run; assert guarded_run.run(['cat', 'log'], run_dir='printed').exit_code == 0"
    yield "`guarded_run.run`, with the import", "a job that prints 2 MB", python(call)
    yield "`logs`", "2 MB", [GUARD, "logs", "printed"]
    calls = f"await asyncio.gather(*(guarded_run.run_async(['true']) for _ in range({2 * scale})))"
    call = f"import asyncio, guarded_run\nasync def main(): {calls}\nasyncio.run(main())"
    yield "`guarded_run.run_async`", "2 jobs at once", python(call)

    cost(work, [GUARD, "nodes", "--add", f"gpu[1-{10 * scale}]", "--reason", "slow"])
    yield "`nodes`", "10 nodes", [GUARD, "nodes"]
    yield "`completion`", "", [GUARD, "completion", "bash"]
    yield "`--help`", "", [GUARD, "--help"]
    start_ranks(work, 8 * scale)
    yield "`stacks`", "8 ranks", [GUARD, "stacks", work.run_dir]


def commands(options):
    rows = {}
    for scale in (1, 10):
        with workplace() as work:
            for name, size, argv in cases(work, scale):
                spent = cost(work, argv, 3 * options.repeats) if size or scale == 1 else None
                cell = f"{spent.wall:.2f} s ({spent.cpu:.2f}), {spent.megabytes:.0f} MB" if spent else ""
                rows.setdefault(name, [name, size]).append(cell)
    return table(["Command", "Usual size", "Time (CPU), memory", "At ten times the size"], *rows.values())
