"""Classic TensorRT picks kernels by timing them, so builds that are compared share its picks."""

from __future__ import annotations

import base64
import contextlib
import hashlib
import os
from typing import Any


class TimingCache:
    """The files that one build's timing cache comes from and goes to. A fresh build has none.

    The user's own is only ever read. The run keeps a copy in its scratch folder, which outlives a
    worker, and another in the journal, for later runs.
    """

    def __init__(self, request: dict[str, Any], version: str) -> None:
        self.users: str = "" if request["fresh"] else request["config"]["timing_cache"]
        name = hashlib.sha256(f"{version} {self.users!a}".encode()).hexdigest()
        ours = (os.path.join(request["scratch"], f"{name}.timing"), request["timing_cache"])
        self._ours = [] if request["fresh"] else [path for path in ours if path]
        self._wanted = request["keeps_cache"]
        self.reply: dict[str, str] = {}  # The cache as the build left it, if that was asked for.

    def earlier(self) -> bytes:
        """What earlier builds picked, or nothing."""
        for path in self._ours:
            with contextlib.suppress(OSError):
                return _read(path)
        return b""

    def given(self) -> bytes:
        return _read(self.users) if self.users else b""

    def keep(self, content: bytes) -> None:
        if self._wanted:
            self.reply = {"timing_cache": base64.b64encode(content).decode()}
        for path in self._ours:
            draft = f"{os.path.splitext(path)[0]}.{os.getpid()}.part"
            with contextlib.suppress(OSError):  # Like any entry of the journal, it may be lost.
                os.makedirs(os.path.dirname(path), 0o700, exist_ok=True)
                with open(draft, "wb") as file:
                    file.write(content)
                os.replace(draft, path)


def _read(path: str) -> bytes:
    with open(path, "rb") as file:
        return file.read()
