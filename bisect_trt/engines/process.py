"""A worker process, seen from outside: start it, call it under a deadline, end it."""

from __future__ import annotations

import contextlib
import itertools
import json
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import ml_dtypes
import numpy as np

from bisect_trt.engines.standalone_script import copy_plainly
from bisect_trt.engines.worker import wire
from bisect_trt.errors import InconclusiveError, InputError

_LAUNCHER = Path(__file__).with_name("worker") / "launch.py"
_POLL_SECONDS = 0.2
_LAST_WORDS_SECONDS = 2  # Longer only if a process that the engine started still holds its output.
_file_numbers = itertools.count()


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


class Worker:
    """Starts on first use, and again after it has died."""

    def __init__(
        self, python: str, adapter: str, scratch: Path, log: Path, **greeting: str
    ) -> None:
        self._command = [python, str(_LAUNCHER), adapter]
        self._greeting = {"scratch": str(scratch), **greeting}
        self._scratch = scratch
        self._log = log
        self._process: subprocess.Popen[bytes] | None = None
        self._replies: queue.Queue[dict[str, Any] | None] = queue.Queue()
        self._logging: threading.Thread | None = None
        self._closing = threading.Lock()  # One thread may close it while another starts it.
        self._closed = False

    @property
    def alive(self) -> bool:
        return self._process is not None

    def new_file(self) -> str:
        return str(self._scratch / f"{next(_file_numbers)}.bin")

    def call(self, call: str, deadline: Callable[[str], float], **arguments: Any) -> Reply:
        self.send(call, **arguments)
        return self.wait(deadline)

    def send(self, call: str, **arguments: Any) -> None:
        with self._closing:
            if self._closed:
                raise _stopped()
            process = self._process or self._start()
        assert process.stdin is not None
        with contextlib.suppress(OSError, ValueError):  # A dead worker is reported by wait().
            line = json.dumps({"call": call, **self._greeting, **arguments})
            process.stdin.write(line.encode() + b"\n")
            process.stdin.flush()

    def wait(self, deadline: Callable[[str], float]) -> Reply:
        """`deadline` gives the seconds allowed for each stage that the worker enters."""
        process = self._process  # An interrupt may stop the worker while another thread waits.
        if process is None:
            raise _stopped()
        stage = "launch"
        due = time.monotonic() + deadline(stage)
        while True:
            try:
                message = self._replies.get(timeout=_POLL_SECONDS)
            except queue.Empty:
                if time.monotonic() > due:
                    self.stop()
                    return Reply(stage, timed_out=True)
                if process.poll() is None or not self._replies.empty():
                    continue
                message = None
            if message is None:
                return self._post_mortem(process, stage)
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
        if process is None:
            return
        with contextlib.suppress(OSError):
            if sys.platform == "win32":
                process.kill()
            else:
                os.killpg(process.pid, signal.SIGKILL)
        process.wait()
        if self._logging is not None:
            self._logging.join(_LAST_WORDS_SECONDS)
        with contextlib.suppress(OSError):
            assert process.stdin is not None
            process.stdin.close()

    def _start(self) -> subprocess.Popen[bytes]:
        ours, theirs = os.pipe()
        channel, options = _inherit(theirs)
        # Engines leave temporary files behind when killed; here they go with the scratch folder.
        temporary = dict.fromkeys(("TMPDIR", "TEMP", "TMP"), str(self._scratch))
        try:
            self._process = subprocess.Popen(
                [*self._command, str(channel)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                env={**os.environ, **temporary, "PYTHONUNBUFFERED": "1"},
                **options,
            )
        except OSError as error:
            os.close(ours)
            raise InputError(
                f"Cannot start {self._command[0]}: {error.strerror}.",
                "Give --python the path of a Python interpreter.",
            ) from error
        finally:
            os.close(theirs)
        logging = threading.Thread(target=_log, args=(self._process.stdout, self._log), daemon=True)
        logging.start()
        self._logging, self._replies = logging, queue.Queue()
        pipe = os.fdopen(ours, encoding="utf-8")
        threading.Thread(target=_forward, args=(pipe, self._replies), daemon=True).start()
        return self._process

    def _post_mortem(self, process: subprocess.Popen[bytes], stage: str) -> Reply:
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(5)
        status = process.returncode or 0
        self.stop()
        try:
            cause = signal.Signals(-status).name
        except ValueError:
            cause = f"exit status {status}"
        return Reply(stage, died=cause, killed=cause == "SIGKILL")


def read_tensors(manifest: Mapping[str, Any]) -> dict[str, np.ndarray]:
    return wire.read(manifest, dtype_named)


def dtype_named(name: str) -> np.dtype:
    return np.dtype(getattr(ml_dtypes, name, name))


def _stopped() -> InconclusiveError:
    return InconclusiveError("The worker was stopped.")


def _inherit(descriptor: int) -> tuple[int, dict[str, Any]]:
    """Hands the child one pipe, and keeps Ctrl-C for the parent to handle."""
    if sys.platform == "win32":
        import msvcrt

        handle = msvcrt.get_osfhandle(descriptor)
        os.set_handle_inheritable(handle, True)
        return handle, {
            "startupinfo": subprocess.STARTUPINFO(lpAttributeList={"handle_list": [handle]}),
            "creationflags": subprocess.CREATE_NEW_PROCESS_GROUP,
        }
    return descriptor, {"pass_fds": [descriptor], "start_new_session": True}


def _log(printed: IO[bytes], path: Path) -> None:
    with printed:
        with contextlib.suppress(OSError), path.open("ab") as log:
            copy_plainly(printed, log)
        for _ in printed:  # A log that cannot be written must not stall or break the engine.
            pass


def _forward(pipe: IO[str], replies: queue.Queue[dict[str, Any] | None]) -> None:
    with pipe, contextlib.suppress(ValueError):  # A dying worker may leave half a line.
        for line in pipe:
            replies.put(json.loads(line))
    replies.put(None)
