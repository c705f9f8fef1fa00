"""The cores and memory that this process may use, and how many builds fit them at a time."""

from __future__ import annotations

import contextlib
import math
import os
from pathlib import Path

from bisect_trt.system.memory import LARGE_WEIGHTS

_MOST_WORKERS = 4
_CORES_A_WORKER = 4
_BYTES_A_WORKER = 3 << 30
_COPIES_OF_THE_WEIGHTS = 8  # What a builder holds at its peak, with room to spare.
# For cgroups v2 and v1: their folder, their limit, and what they hold that cannot be reclaimed.
_CGROUPS = {
    "": ("sys/fs/cgroup", "memory.max", ("anon", "shmem")),
    "memory": ("sys/fs/cgroup/memory", "memory.limit_in_bytes", ("total_rss", "total_shmem")),
}


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, period, *_ = (*_numbers(Path("/sys/fs/cgroup/cpu.max")), 0, 0)
    return max(min(usable or 1, quota // period) if period else usable or 1, 1)


def free_memory(root: Path = Path("/")) -> float:
    """Of the machine, and under the limit of every cgroup that we are in. Infinite if unknown."""
    free = _table(root / "proc/meminfo").get("MemAvailable:", math.inf) * 1024
    for line in _lines(root / "proc/self/cgroup"):
        _, controllers, path = line.split(":", 2)
        if controllers in _CGROUPS:
            top, limit_file, kinds = _CGROUPS[controllers]
            own = Path(path.lstrip("/"))
            for folder in (root / top / each for each in (own, *own.parents)):
                for limit in _numbers(folder / limit_file):
                    used = _table(folder / "memory.stat")
                    free = min(free, limit - sum(used.get(kind, 0) for kind in kinds))
    return max(free, 0)


def in_memory(folder: Path, mounts: Path = Path("/proc/self/mounts")) -> bool:
    """Whether files there take memory, as on a tmpfs."""
    kinds = {Path(words[1]): words[2] for words in map(str.split, _lines(mounts))}
    real = folder.resolve()
    return next((kinds[p] for p in (real, *real.parents) if p in kinds), "") in ("tmpfs", "ramfs")


def workers_that_fit(model: Path, memory: float, wanted: int = 0) -> int:
    """They take up to half of the memory. One where that is unknown."""
    size = _size_with_weights(model)
    if not wanted and size >= LARGE_WEIGHTS:  # A second worker would double the memory.
        return 1
    each = _BYTES_A_WORKER + _COPIES_OF_THE_WEIGHTS * size
    fit = int(memory // 2 // each) if math.isfinite(memory) else 1
    return max(min(wanted or min(cores() // _CORES_A_WORKER, _MOST_WORKERS), fit), 1)


def _size_with_weights(model: Path) -> int:
    """A guess before the model is read: external data is usually named after it."""
    with contextlib.suppress(OSError):
        alike = (file for file in model.parent.iterdir() if file.name.startswith(model.name))
        return sum(file.stat().st_size for file in alike)
    return 0


def _lines(path: Path) -> list[str]:
    with contextlib.suppress(OSError):
        return path.read_text(errors="replace").splitlines()
    return []


def _table(path: Path) -> dict[str, int]:
    rows = (line.split() for line in _lines(path))
    return {row[0]: int(row[1]) for row in rows if row[1:] and row[1].isdigit()}


def _numbers(path: Path) -> list[int]:
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for word in path.read_text().split()]
    return []
