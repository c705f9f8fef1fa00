"""A worker's loop: one JSON request a line on standard input, replies on a pipe of their own.

Engines print straight to the process's output, so that goes to the log and carries no protocol.
"""

from __future__ import annotations

import ctypes
import importlib
import json
import os
import signal
import sys
import time
import traceback
from typing import IO, Any

from .gpu import use_gpu
from .heap import peak

_PR_SET_PDEATHSIG = 1
_PROGRESS_SECONDS = 0.25


class EngineError(Exception):
    """The engine refused. `nodes` maps the nodes that it named to its reason for each."""

    def __init__(self, message: str, nodes: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.nodes = nodes or {}


class Channel:
    def __init__(self, file: IO[str]) -> None:
        self._file = file
        self.stage = "launch"
        self._told_at = 0.0

    def send(self, message: dict[str, Any]) -> None:
        self._file.write(json.dumps(message) + "\n")
        self._file.flush()

    def enter(self, stage: str) -> None:
        """Starts a new deadline, and says where the engine was if it dies."""
        self.stage = stage
        self.send({"entered": stage})

    def progress(self, done: int) -> None:
        """Says now and then how far the work is. That starts no new deadline."""
        if (now := time.monotonic()) > self._told_at + _PROGRESS_SECONDS:
            self._told_at = now
            self.send({"done": done})


def serve(adapter_module: str, descriptor: int) -> None:
    if sys.platform == "win32":
        import msvcrt

        descriptor = msvcrt.open_osfhandle(descriptor, os.O_WRONLY)
    if sys.platform == "linux":
        # A hung engine never reads the end of its input, so have the kernel end it with its parent.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    os.set_inheritable(descriptor, False)
    channel = Channel(os.fdopen(descriptor, "w", encoding="utf-8"))

    adapter = None
    for line in sys.stdin:
        request = json.loads(line)
        try:
            if adapter is None:
                use_gpu(int(request.get("gpu", 0)))
                adapter = importlib.import_module(adapter_module).ADAPTER(channel, request)
            channel.send({"result": getattr(adapter, request["call"])(request), "peak": peak()})
        except Exception as error:
            refused = isinstance(error, EngineError)
            if not refused:
                traceback.print_exc()
            message = str(error) if refused else f"{type(error).__name__}: {error}"
            nodes = error.nodes if isinstance(error, EngineError) else {}
            channel.send({"error": message, "refused": refused, "nodes": nodes})
