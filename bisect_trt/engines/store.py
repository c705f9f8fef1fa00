"""A folder of checksummed files, bounded in size, that any number of processes may share.

An entry is a ZIP file that appears by one rename, so it needs no lock. One that is torn or damaged
fails its checksum and counts as absent. No failure to read or write ever reaches the caller.
"""

from __future__ import annotations

import contextlib
import os
import re
import tempfile
import zipfile
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

Value = TypeVar("Value")

# The folder may be one of the user's, so nothing else in it is ever counted or removed.
_OURS = re.compile(r"[0-9a-f]{64}\.(zip|timing|\w+\.part)")
_BLOCK_BYTES = 4096
_DAMAGE = (
    OSError,
    EOFError,
    KeyError,
    RuntimeError,
    TypeError,
    ValueError,
    zipfile.BadZipFile,
    zlib.error,
)


class Store:
    def __init__(self, folder: Path, most_bytes: int) -> None:
        self.folder = folder
        self.trouble = ""  # Why the last write that failed did.
        self._most_bytes = most_bytes
        self._unchecked_bytes = 0

    def has(self, key: str) -> bool:
        return os.path.exists(self._path(key))

    def takes(self, size: int) -> bool:
        """Whether an entry of this many bytes would be kept."""
        return size <= self._most_bytes // 2

    def read(self, key: str, decode: Callable[[zipfile.ZipFile], Value]) -> Value | None:
        try:
            with zipfile.ZipFile(self._path(key)) as archive:
                value = decode(archive)
        except _DAMAGE:
            return None
        with contextlib.suppress(OSError):
            os.utime(self._path(key))  # The entries unused for longest go first.
        return value

    def write(self, key: str, size: int, encode: Callable[[zipfile.ZipFile], None]) -> None:
        if not self.takes(size):
            return
        draft = ""
        try:
            self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
            descriptor, draft = tempfile.mkstemp(".part", f"{key}.", self.folder)
            with open(descriptor, "wb") as file, zipfile.ZipFile(file, "w") as archive:
                encode(archive)
            os.replace(draft, self._path(key))
        except OSError as error:
            self.trouble = error.strerror or str(error)
        finally:
            with contextlib.suppress(OSError):
                os.unlink(draft)
        self._unchecked_bytes += size + _BLOCK_BYTES
        if self._unchecked_bytes > self._most_bytes // 16:
            self.prune()

    def prune(self) -> None:
        if not self._unchecked_bytes:
            return
        self._unchecked_bytes = 0
        files = []
        with contextlib.suppress(OSError), os.scandir(self.folder) as entries:
            for entry in (entry for entry in entries if _OURS.fullmatch(entry.name)):
                with contextlib.suppress(OSError):  # Another run may have removed it.
                    status = entry.stat()
                    files.append((status.st_mtime_ns, status.st_size + _BLOCK_BYTES, entry.path))
        total = 0
        for _, size, path in sorted(files, reverse=True):
            total += size
            if total > self._most_bytes:
                with contextlib.suppress(OSError):
                    os.unlink(path)

    def _path(self, key: str) -> Path:
        return self.folder / f"{key}.zip"
