"""Whether a folder is still there when the job comes back, perhaps on another node."""

import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path

_ON_THIS_NODE = {"btrfs", "ext2", "ext3", "ext4", "f2fs", "overlay", "ramfs", "tmpfs", "xfs", "zfs"}
_SHARED = {"beegfs", "ceph", "cifs", "dvs", "gpfs", "lustre", "nfs", "nfs4", "panfs", "wekafs"}


def file_systems() -> dict[Path, str]:
    """The type of each mount point."""
    rows = (line.split() for line in os.fsdecode(Path("/proc/self/mounts").read_bytes()).splitlines())
    return {Path(re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), row[1])): row[2] for row in rows}


def stays_behind(folder: Path, usual_places: Iterable[str], mounts: Mapping[Path, str]) -> bool:
    """A local disk alone proves nothing: the cluster may be this one machine."""

    def kind(path: Path | str) -> str:
        real = Path(os.path.realpath(path))
        return next((mounts[above] for above in (real, *real.parents) if above in mounts), "")

    return kind(folder) in _ON_THIS_NODE and any(kind(place) in _SHARED for place in usual_places)
