"""TensorRT-RTX compiles kernels when a context is made. The workers of a run share them by file."""

from __future__ import annotations

import contextlib
import glob
import os
import time
from typing import Any

_WORTH_SHARING_SECONDS = 0.2


class KernelCache:
    """Each worker writes a file of its own, and merges the others' into its runtime cache."""

    def __init__(self, prefix: str) -> None:
        self._prefix = prefix
        self._own = f"{prefix}.{os.getpid()}.jit"
        self._cache: Any = None
        self._merged: dict[str, int] = {}  # The files, with the time at which each was written.

    def create_context(self, engine: Any, config: Any) -> Any:
        if self._cache is None:
            self._cache, self._merged = config.create_runtime_cache(), {}
        for path in glob.glob(f"{glob.escape(self._prefix)}.*.jit"):
            with contextlib.suppress(OSError), open(path, "rb") as file:
                if self._merged.get(path) != (written := os.fstat(file.fileno()).st_mtime_ns):
                    self._cache.deserialize(file.read())
                    self._merged[path] = written
        config.set_runtime_cache(self._cache)
        start = time.monotonic()
        context = engine.create_execution_context(config)
        if context is None:
            self._cache = None  # It now holds a failed entry, and a hit on that segfaults.
        elif time.monotonic() - start > _WORTH_SHARING_SECONDS:
            self._share()
        return context

    def _share(self) -> None:
        with contextlib.suppress(OSError):
            draft = f"{self._own}.part"
            with open(draft, "wb") as file:
                file.write(self._cache.serialize())
            os.replace(draft, self._own)
            self._merged[self._own] = os.stat(self._own).st_mtime_ns
