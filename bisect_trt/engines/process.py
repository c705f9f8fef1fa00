"""A worker process, seen from outside: start it, call it under a deadline, end it."""

from __future__ import annotations

import contextlib
import dataclasses
import io
import itertools
import json
import queue
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

from bisect_trt.engines.host import HERE, Host, Process, Request, Result
from bisect_trt.engines.standalone_script import copy_plainly
from bisect_trt.engines.worker import spill, wire
from bisect_trt.errors import InconclusiveError, InputError

_POLL_SECONDS = 0.2
_file_numbers = itertools.count()
# A reply that is too small to map is kept in memory, and those for hundreds of samples add up.
_small_replies = spill.Room(1 << 26)
_holding = threading.Lock()


@dataclass(frozen=True)
class Reply:
    """Exactly one of `result`, `error`, `died` and `timed_out` is set."""

    stage: str
    result: dict[str, Any] | None = None
    error: str = ""
    refused: bool = False
    nodes: Mapping[str, str] = field(default_factory=dict)
    died: str = ""
    killed: bool = False
    timed_out: bool = False
    peak: int = 0  # The most memory that the process has had, with a result.


class Worker:
    """Starts on first use, and again after it has died. A lost host is an error, never a reply."""

    def __init__(
        self,
        python: str,
        adapter: str,
        scratch: Path,
        log: Path,
        host: Host = HERE,
        **greeting: str,
    ) -> None:
        self._python = python
        self._adapter = adapter
        self._host = host
        self._greeting = {"scratch": host.scratch(scratch), **greeting}
        self._scratch = scratch
        self._process: Process | None = None
        self._inbox = _Inbox(log)
        self._closing = threading.Lock()  # One thread may close it while another starts it.
        self._closed = False
        self.on_progress: Callable[[int], None] = lambda done: None

    @property
    def alive(self) -> bool:
        return self._process is not None

    def new_file(self) -> str:
        return str(self._scratch / f"{next(_file_numbers)}.bin")

    def call(self, call: str, deadline: Callable[[str], float], **arguments: Any) -> Reply:
        replies = []

        def ask(request: Request) -> Result:
            self.send(call, **request)
            replies.append(self.wait(deadline))
            return replies[0].result

        result = self._host.exchange(arguments, ask)
        return dataclasses.replace(replies[0], result=result)

    def send(self, call: str, **arguments: Any) -> None:
        with self._closing:
            if self._closed:
                raise _stopped()
            process = self._process or self._start()
        process.write(json.dumps({"call": call, **self._greeting, **arguments}).encode() + b"\n")

    def wait(self, deadline: Callable[[str], float]) -> Reply:
        """`deadline` gives the seconds allowed for each stage that the worker enters."""
        process = self._process  # An interrupt may stop the worker while another thread waits.
        if process is None:
            raise _stopped()
        messages, stage = self._inbox.messages, "launch"
        due = time.monotonic() + deadline(stage)
        while True:
            try:
                message = messages.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if time.monotonic() > due:
                    process.catch_up()  # A link that is slow or gone is not an engine that hangs.
                    if messages.empty():
                        self.stop()
                        return Reply(stage, timed_out=True)
                continue
            if "done" in message:
                self.on_progress(message["done"])
                if time.monotonic() <= due:
                    continue
                self.stop()
                return Reply(stage, timed_out=True)
            if "died" in message:
                self.stop()
                process.catch_up()  # Nor is it one that crashes.
            if "entered" not in message:
                return Reply(stage, **message)
            stage = message["entered"]
            due = time.monotonic() + deadline(stage)

    def close(self) -> None:
        with self._closing:
            self._closed = True
        self.stop()

    def stop(self) -> None:
        process, self._process = self._process, None
        if process is not None:
            process.stop()

    def _start(self) -> Process:
        self._inbox = _Inbox(self._inbox.log)
        try:
            self._process = self._host.start_worker(
                self._python, self._adapter, self._greeting["scratch"], self._inbox
            )
        except OSError as error:
            raise InputError(
                f"Cannot start {self._host.title(self._python)}: {error.strerror}.",
                "Give --python the path of a Python interpreter.",
            ) from error
        return self._process


class _Inbox:
    """Listens to one process: its replies and its end are queued, and its output is logged."""

    def __init__(self, log: Path) -> None:
        self.log = log
        self.messages: queue.Queue[dict[str, Any]] = queue.Queue()

    def replied(self, line: bytes) -> None:
        with contextlib.suppress(ValueError):  # A dying worker may leave half a line.
            self.messages.put(json.loads(line))

    def printed(self, line: bytes) -> None:
        # A log that cannot be written must not stall or break the engine.
        with contextlib.suppress(OSError), self.log.open("ab") as log:
            copy_plainly(io.BytesIO(line), log)

    def ended(self, status: int, cause: str) -> None:
        self.messages.put({"died": cause, "killed": cause == "SIGKILL"})


def read_tensors(manifest: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return wire.read(manifest, dtype_named, spill.map_file, _hold)


def _hold(content: np.ndarray) -> np.ndarray:
    with _holding:
        return _small_replies.hold(content)


def dtype_named(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def _stopped() -> InconclusiveError:
    return InconclusiveError("The worker was stopped.")
