"""TensorRT-RTX compiles kernels when a context is made. The workers of a run share them by file."""

from __future__ import annotations

import contextlib
import os
import sys
import time
from typing import Any

_WORTH_SHARING_SECONDS = 0.5
_LONGEST_WAIT_SECONDS = 120.0


class KernelCache:
    def __init__(self, path: str) -> None:
        self._path = path
        self._cache: Any = None
        self._version = 0  # Of the file, when it was last read or written here.

    def wait_for_first(self) -> Any:
        """Until one context exists, all workers would compile the same kernels. So one does."""
        if sys.platform == "win32" or self._on_disk():
            return contextlib.nullcontext()
        import fcntl

        lock = open(self._path + ".lock", "wb")  # noqa: SIM115
        due = time.monotonic() + _LONGEST_WAIT_SECONDS
        while time.monotonic() < due and not self._on_disk():
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                break
            time.sleep(0.02)
        return lock

    def create_context(self, engine: Any, config: Any) -> Any:
        version = self._on_disk()
        if self._cache is None or version != self._version:
            self._cache, self._version = config.create_runtime_cache(), version
            with contextlib.suppress(OSError), open(self._path, "rb") as file:
                self._cache.deserialize(file.read())
        config.set_runtime_cache(self._cache)
        start = time.monotonic()
        context = engine.create_execution_context(config)
        if context is None:
            self._cache = None  # It now holds a failed entry, and a hit on that segfaults.
        elif time.monotonic() - start > _WORTH_SHARING_SECONDS:
            self._share()
        return context

    def _share(self) -> None:
        draft = f"{self._path}.{os.getpid()}"
        with contextlib.suppress(OSError):
            with open(draft, "wb") as file:
                file.write(self._cache.serialize())
            os.replace(draft, self._path)
            self._version = self._on_disk()

    def _on_disk(self) -> int:
        try:
            return os.stat(self._path).st_mtime_ns
        except OSError:
            return 0
