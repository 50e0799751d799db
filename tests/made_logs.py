"""Short logs in the shapes that launchers and libraries print, and an account that has read them."""

from guarded_run.judging.account import Account
from guarded_run.reading.origins import Layout
from guarded_run.reading.rules import Rulebook

PEER_CLOSED = "RuntimeError: [gloo/transport/tcp/pair.cc:553] Connection closed by peer [10.0.0.2]:4242."
OOM = "torch.OutOfMemoryError: CUDA out of memory. Tried to allocate 2.00 GiB."
WATCHDOG = (
    "[rank0]:[E310 07:26:53.8 ProcessGroupNCCL.cpp:616] [Rank 0] Watchdog caught collective operation "
    "timeout: WorkNCCL(SeqNum=9, OpType=ALLREDUCE) ran for 600084 milliseconds before timing out.\n"
)
CANCELLED = "slurmstepd: error: *** STEP 3.0 ON n1 CANCELLED AT 2027-01-02T14:22:53 ***\n"
TIME_LIMIT = CANCELLED.replace(" ***\n", " DUE TO TIME LIMIT ***\n")


def read(text, layout=None, rules=(), progress=()):
    account = Account(Rulebook.load(rules, progress), layout or Layout())
    account.feed("log", text if isinstance(text, bytes) else text.encode(), 0.0)
    account.close(0.0)
    return account


def steps(first, last):
    return "".join(f"step {step}/100 loss {3 - step / 100:.3f}\n" for step in range(first, last + 1))


def traceback(error, prefix="", *, caught=False, inner='"/work/model.py", line 9, in forward'):
    outer = '"/work/train.py", line 40, in ' + ("train" if caught else "<module>")
    lines = ["Traceback (most recent call last):", f"  File {outer}", "    main()", f"  File {inner}"]
    return "".join(f"{prefix}{line}\n" for line in [*lines, "    return f(x)", "           ^^^^", error])


def torchrun_failed(local_rank, code, rank=None, host="n2"):
    return (
        "E0102 15:46:53.509000 11498 torch/distributed/elastic/multiprocessing/api.py:1002] failed "
        f"(exitcode: {code}) local_rank: {local_rank} (pid: 725) of binary: /usr/bin/python\n"
        + traceback("torch.distributed.elastic.multiprocessing.errors.ChildFailedError: ")
        + "Root Cause (first observed failure):\n[0]:\n  time      : 2027-01-02_15:46:53\n"
        f"  host      : {host}\n"
        f"  rank      : {local_rank if rank is None else rank} (local_rank: {local_rank})\n"
        f"  exitcode  : {code} (pid: 725)\n  error_file: <N/A>\n"
    )


def mpirun_failed(rank, signal):
    return f"mpirun noticed that process rank {rank} with PID 0 on node n2 exited on signal {signal} (x).\n"


def bar(step, total, label="", postfix=""):
    return f"\r{label}{100 * step // total:3d}%|██▍   | {step}/{total} [00:05<00:10,  2.50s/it{postfix}]"
