"""What this process has in memory, and when what it has freed goes back to the system."""

from __future__ import annotations

import contextlib
import ctypes
import mmap
import sys
from typing import NamedTuple

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
# The most that glibc takes. It seldom fits a tensor into the gap of another, so larger ones would
# double the heap.
_MAPPED_AFRESH_FROM = 1 << 25


class Resident(NamedTuple):
    """In bytes. Both are zero where the system does not tell."""

    own: int = 0
    mapped: int = 0


def resident() -> Resident:
    with contextlib.suppress(OSError), open("/proc/self/statm", "rb", buffering=0) as file:
        total, mapped = (int(word) * mmap.PAGESIZE for word in file.read().split()[1:3])
        return Resident(total - mapped, mapped)
    return Resident()


def peak() -> int:
    """The most that has been resident, or zero."""
    with contextlib.suppress(OSError), open("/proc/self/status", "rb") as file:
        return sum(int(line.split()[1]) << 10 for line in file if line.startswith(b"VmHWM:"))
    return 0


def keep_freed(most: int) -> None:
    """glibc maps every tensor afresh, and the page faults cost more than most nodes do.

    So it is told to keep what small ones free, up to `most` bytes.
    """
    _call("mallopt", _M_MMAP_THRESHOLD, min(_MAPPED_AFRESH_FROM, most // 4))
    _call("mallopt", _M_TRIM_THRESHOLD, most)


class Heap:
    """A worker's heap, which keeps what is freed until `give_back`."""

    def __init__(self) -> None:
        self._rest = resident().own  # What it holds between requests.
        keep_freed(2**31 - 1)

    def give_back(self, above: int) -> bool:
        """If the process has grown by more than that."""
        if grown := resident().own > self._rest + above:
            _call("malloc_trim", 0)
        return grown

    def rest(self, idle: int) -> None:
        """After a request. It may keep `idle` bytes for the next."""
        if self.give_back(idle):
            self._rest = resident().own


def _call(name: str, *arguments: int) -> None:
    if sys.platform == "linux":
        with contextlib.suppress(AttributeError):  # Other C libraries lack the call.
            getattr(ctypes.CDLL(None), name)(*arguments)
