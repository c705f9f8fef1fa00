"""How many builds this machine can make at a time without slowing any of them."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

_MOST_WORKERS = 4
_CORES_A_WORKER = 4
_BYTES_A_WORKER = 3 << 30
_COPIES_OF_THE_WEIGHTS = 8  # What a builder holds at its peak, with room to spare.


def cores() -> int:
    usable = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    quota, period, *_ = (*_numbers("/sys/fs/cgroup/cpu.max"), 0, 0)
    return max(min(usable or 1, quota // period) if period else usable or 1, 1)


def workers_that_fit(model: Path) -> int:
    """One where the free memory is unknown."""
    free = min(_available(), *_numbers("/sys/fs/cgroup/memory.max"), 1 << 60)
    each = _BYTES_A_WORKER + _COPIES_OF_THE_WEIGHTS * _size_with_weights(model)
    return max(min(cores() // _CORES_A_WORKER, free // 2 // each, _MOST_WORKERS), 1)


def _size_with_weights(model: Path) -> int:
    """A guess before the model is read: external data is usually named after it."""
    with contextlib.suppress(OSError):
        alike = (file for file in model.parent.iterdir() if file.name.startswith(model.name))
        return sum(file.stat().st_size for file in alike)
    return 0


def _available() -> int:
    with contextlib.suppress(OSError):
        for line in Path("/proc/meminfo").read_text().splitlines():
            if line.startswith("MemAvailable:"):
                return int(line.split()[1]) << 10
    return 0


def _numbers(path: str) -> list[int]:
    with contextlib.suppress(OSError, ValueError):
        return [int(word) for word in Path(path).read_text().split()]
    return []
