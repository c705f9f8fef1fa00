"""Scratch folders. One that a killed run left behind is removed by the next run."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import stat
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

_PREFIX, _HIDDEN_PREFIX = "bisect-trt-", ".bisect-trt-"
_LOCK, _WORK = "lock", "work"


@contextlib.contextmanager
def scratch_folder(inside: Path | None = None) -> Iterator[Path]:
    """An empty folder, locked for as long as this process is inside the block.

    It lies under TMPDIR, or is hidden `inside` a folder of the user's.
    """
    parent = inside or Path(tempfile.gettempdir())
    remove_abandoned(parent)
    folder = Path(tempfile.mkdtemp(prefix=_HIDDEN_PREFIX if inside else _PREFIX, dir=parent))
    try:
        with (folder / _LOCK).open("xb", buffering=0) as file:
            # Signed only once it is locked, so no other run takes a new folder for a dead one.
            with contextlib.suppress(OSError):
                _lock(file)
                file.write(_signature(folder))
            (folder / _WORK).mkdir()
            yield folder / _WORK
    finally:
        _remove(folder)


def remove_abandoned(parent: Path) -> None:
    for folder in (*parent.glob(f"{_PREFIX}*"), *parent.glob(f"{_HIDDEN_PREFIX}*")):
        with contextlib.suppress(OSError):
            if _is_abandoned(folder):
                _remove(folder)


def _signature(folder: Path) -> bytes:
    """It fits no copy of the folder, and no other machine, whose locks we may not see."""
    return os.fsencode(f"{folder.name} on {platform.node()}\n")


def _is_abandoned(folder: Path) -> bool:
    """Raises OSError if its run still holds the lock."""
    for path, is_kind in ((folder, stat.S_ISDIR), (folder / _LOCK, stat.S_ISREG)):
        found = path.lstat()
        if not is_kind(found.st_mode) or (sys.platform != "win32" and found.st_uid != os.geteuid()):
            return False
    signature = _signature(folder)
    with (folder / _LOCK).open("r+b", buffering=0) as file:
        if file.read(len(signature) + 1) != signature:
            return False
        _lock(file)
    return True


def _lock(file: IO[bytes]) -> None:
    """The system drops the lock when the process ends, however it ends."""
    if sys.platform == "win32":
        import msvcrt

        file.seek(0)
        msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
    else:
        import fcntl

        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)


def _remove(folder: Path) -> None:
    """The lock goes last, so that a removal which is cut short is taken up again."""
    shutil.rmtree(folder / _WORK, ignore_errors=True)
    shutil.rmtree(folder, ignore_errors=True)
