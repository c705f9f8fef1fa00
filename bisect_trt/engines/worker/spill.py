"""Keeps tensors in scratch files, with few of their pages in memory.

A mapped page stays resident once it has been read. A thread therefore drops such pages as they
mount up, whoever reads them. That is safe at any time, since they are read again from the file.
"""

from __future__ import annotations

import contextlib
import mmap
import os
import tempfile
import threading
import time
import weakref
from typing import IO

import numpy as np

from .heap import resident
from .wire import map_plainly

_MOST_RESIDENT = 1 << 25  # Reading a dropped page again costs little, so this can be small.
_WATCH_SECONDS = 0.01  # A comparison reads about that much in this time.
_LOOKS_IN_A_ROW = 100  # Then it ends, if the maps have gone.
_SMALLEST_SPILLED = 1 << 16  # Less is not worth a call to the system.
_SMALLEST_FILE = 1 << 26  # Each map keeps a file open, so small tensors share one.
_ALIGNMENT = 64

_maps: list[weakref.ref[mmap.mmap]] = []
_lock = threading.Lock()
_watching = False


def map_file(file: IO[bytes]) -> mmap.mmap:
    """For reading. The map outlives `file`."""
    global _watching
    content = map_plainly(file)
    with _lock:
        _maps[:] = [*(each for each in _maps if each() is not None), weakref.ref(content)]
        if not _watching and _could_mount_up() and resident().mapped:
            _watching = True
            threading.Thread(target=_watch, daemon=True).start()
    return content


def _could_mount_up() -> bool:
    return sum(len(each() or b"") for each in _maps) > _MOST_RESIDENT


def _watch() -> None:
    global _watching
    least = 0  # What stays after a drop: libraries and weights.
    while True:
        for _ in range(_LOOKS_IN_A_ROW):
            time.sleep(_WATCH_SECONDS)
            now = resident().mapped
            least = min(least, now)
            if now > least + _MOST_RESIDENT:
                _drop_pages()
                least = resident().mapped
        with _lock:
            if not (_watching := _could_mount_up()):
                return


def _drop_pages() -> None:
    for each in list(_maps):
        if (content := each()) is not None:
            with contextlib.suppress(OSError):  # Locked pages stay.
                content.madvise(mmap.MADV_DONTNEED)


class Room:
    """Holds arrays in memory up to `size` bytes at a time, and any more in files under TMPDIR."""

    def __init__(self, size: int, smallest_file: int = _SMALLEST_FILE) -> None:
        self._left = size
        self._smallest_file = smallest_file
        self._held: set[int] = set()
        self._latest: tuple[weakref.ref[mmap.mmap], IO[bytes]] | None = None

    def hold(self, array: np.ndarray) -> np.ndarray:
        """The array or a read-only copy. Its room is free again once it is."""
        small = array.nbytes < _SMALLEST_SPILLED
        if small or array.dtype.hasobject or not array.flags.writeable or id(array) in self._held:
            return array
        if array.nbytes > self._left:
            return self._spill(array)
        self._left -= array.nbytes
        self._held.add(id(array))
        weakref.finalize(array, self._free, id(array), array.nbytes)
        return array

    def _free(self, key: int, size: int) -> None:
        self._held.remove(key)
        self._left += size

    def _spill(self, array: np.ndarray) -> np.ndarray:
        content = self._latest[0]() if self._latest else None
        if self._latest and content and self._latest[1].tell() + array.nbytes <= len(content):
            file = self._latest[1]
        else:
            file, content = _new_file(max(array.nbytes, self._smallest_file))
            self._latest = weakref.ref(content), file
        start = file.tell()
        file.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8).data)
        file.flush()
        file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
        data = np.frombuffer(content, np.uint8, array.nbytes, start)
        return data.view(array.dtype).reshape(array.shape)


def _new_file(size: int) -> tuple[IO[bytes], mmap.mmap]:
    """It has no name, and lasts as long as the map."""
    file = tempfile.TemporaryFile()  # noqa: SIM115
    file.truncate(size)
    content = map_file(file)
    weakref.finalize(content, file.close)
    return file, content
