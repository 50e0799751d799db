"""Runs a scheduler's commands, with a time-out and retries."""

import signal
import subprocess
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

from guarded_run.schedulers.protocol import SchedulerError

# What Slurm, PBS and HTCondor say when their controller is busy or restarting.
_BUSY = (
    "timed out",
    "unable to contact",
    "temporarily",
    "try again",
    "zero bytes were transmitted",
    "connect failure",
    "connection refused",
    "cannot connect",
    "can't connect",
    "failed to connect",
    "standby mode",
)
# A scheduler sends these to every process of the job, a command that is requeueing it included.
_DEAF_TO = {signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}


class UnansweredError(SchedulerError):
    """The request may or may not have been carried out."""


def call(
    argv: Sequence[str],
    *,
    env: Mapping[str, str] | None = None,
    cwd: Path | str | None = None,
    timeout: float = 20.0,
    tries: int = 3,
    ok: Collection[int] = (0,),
) -> str:
    """Its standard output. Only a call with no answer is repeated; pass `tries=1` where twice is harmful."""

    def once() -> str:
        try:
            with _blocked(_DEAF_TO):
                done = subprocess.run(
                    argv,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    env=env,
                    cwd=cwd,
                    timeout=timeout,
                    encoding="utf-8",
                    errors="surrogateescape",
                    process_group=0,
                )
        except subprocess.TimeoutExpired:
            raise UnansweredError(f"{argv[0]} did not answer in {timeout:g}s") from None
        except OSError as error:
            raise SchedulerError(f"cannot run {argv[0]}: {error.strerror}") from None
        if done.returncode in ok:
            return done.stdout
        said = " ".join((done.stderr or done.stdout).split()) or f"exit code {done.returncode}"
        busy = done.returncode < 0 or any(phrase in said.lower() for phrase in _BUSY)
        raise (UnansweredError if busy else SchedulerError)(f"{argv[0]}: {said}")

    if tries == 1:
        return once()

    import tenacity

    # The jitter keeps the tasks of a large array from all coming back at once.
    return tenacity.Retrying(
        retry=tenacity.retry_if_exception_type(UnansweredError),
        stop=tenacity.stop_after_attempt(tries),
        wait=tenacity.wait_random_exponential(min=0.5, max=8),
        reraise=True,
    )(once)


@contextmanager
def _blocked(signals: Collection[signal.Signals]) -> Iterator[None]:
    """A child inherits this thread's mask, so it is deaf from its first instruction."""
    before = signal.pthread_sigmask(signal.SIG_BLOCK, signals)
    try:
        yield
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, before)
