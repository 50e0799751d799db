"""The variables that let the guard see a job."""

import os
from collections.abc import Mapping
from pathlib import Path

SHIM_FOLDER = os.path.join(os.path.dirname(__file__), "shim")


def progress_file(run_dir: Path) -> Path:
    """Where the job notes progress that it does not print. The guard tails it."""
    return run_dir / "progress.log"


def additions(environ: Mapping[str, str], run_dir: Path) -> dict[str, str]:
    """See shim/sitecustomize.py for what they do."""
    path = environ.get("PYTHONPATH")
    return {
        "PYTHONPATH": SHIM_FOLDER + os.pathsep + path if path else SHIM_FOLDER,
        "GUARDED_RUN_PROBER": f"{os.getpid()}@{os.uname().nodename}",
    }
