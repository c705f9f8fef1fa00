"""The machine on which a candidate runs: this one, or the one behind `--via`."""

from __future__ import annotations

import importlib.util
import os
import platform
import subprocess
import sys
import threading
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, Protocol

from bisect_trt.engines.worker.child import Child, ProcessListener
from bisect_trt.engines.worker.gpu import describe_gpu

PACKAGE = Path(__file__).parents[1]
LAUNCHER = "engines/worker/launch.py"
Request = Mapping[str, Any]
Result = dict[str, Any] | None


class Process(Protocol):
    def write(self, line: bytes) -> None: ...

    def catch_up(self) -> None:
        """Returns once the listener has heard all that was said so far. Raises if it never will."""

    def stop(self) -> None: ...


class Host(Protocol):
    """Any call raises InconclusiveError if the machine can no longer be reached."""

    python: str  # The interpreter to use when none is named.

    def title(self, python: str) -> str:
        """How a message names that interpreter."""

    def platform(self) -> str: ...

    def gpu(self) -> dict[str, str]: ...

    def identity(self, python: str, variables: Sequence[str]) -> tuple[object, ...]:
        """What tells that interpreter, under these environment variables, from any other."""

    def start(self, command: Sequence[str], listener: ProcessListener) -> Process:
        """Raises OSError if there is no such program."""

    def start_worker(
        self, python: str, adapter: str, scratch: str, listener: ProcessListener
    ) -> Process:
        """Likewise. `scratch` is what the method of that name gave."""

    def scratch(self, ours: Path) -> str:
        """The folder for a worker's own files."""

    def lend(self, path: Path) -> str:
        """Where a process there can read this file, or the files in this folder."""

    def exchange(self, request: Request, ask: Callable[[Request], Result]) -> Result:
        """Asks a worker, with the files that the request names. Those of its result end up here."""


class LocalHost:
    """This machine, where a worker reads our files in place."""

    python = sys.executable

    def title(self, python: str) -> str:
        return python

    def platform(self) -> str:
        return f"{platform.system()} {platform.machine()}"

    def gpu(self) -> dict[str, str]:
        return describe_gpu()

    def identity(self, python: str, variables: Sequence[str]) -> tuple[object, ...]:
        return os.path.abspath(python), [os.environ.get(name) for name in variables]

    def start(self, command: Sequence[str], listener: ProcessListener) -> Process:
        return Child(command, listener)

    def start_worker(
        self, python: str, adapter: str, scratch: str, listener: ProcessListener
    ) -> Process:
        # Not even bytecode is written into another interpreter.
        untouched = [] if python == sys.executable else ["-B"]
        arguments = [str(PACKAGE / LAUNCHER), str(polygraphy_folder().parent), adapter]
        return Child([python, *untouched, *arguments], listener, scratch)

    def scratch(self, ours: Path) -> str:
        return str(ours)

    def lend(self, path: Path) -> str:
        return str(path)

    def exchange(self, request: Request, ask: Callable[[Request], Result]) -> Result:
        return ask(request)


HERE: Host = LocalHost()


def polygraphy_folder() -> Path:
    """The copy that is installed with bisect-trt, found without importing it."""
    spec = importlib.util.find_spec("polygraphy")
    return Path(spec.origin).parent if spec and spec.origin else PACKAGE.with_name("polygraphy")


def run_to_end(
    host: Host, command: Sequence[str], timeout: float | None = None
) -> subprocess.CompletedProcess[str]:
    """As `subprocess.run` with the output captured, on any host."""
    heard = _Transcript()
    process = host.start(command, heard)
    try:
        in_time = heard.over.wait(timeout)
        process.catch_up()
    finally:
        process.stop()
    if not in_time:
        raise subprocess.TimeoutExpired(command, timeout or 0)
    out, err = (b"".join(lines).decode(errors="replace") for lines in (heard.out, heard.err))
    return subprocess.CompletedProcess(command, heard.status, out, err)


class _Transcript:
    def __init__(self) -> None:
        self.out: list[bytes] = []
        self.err: list[bytes] = []
        self.status = 0
        self.over = threading.Event()

    def replied(self, line: bytes) -> None:
        self.out.append(line)

    def printed(self, line: bytes) -> None:
        self.err.append(line)

    def ended(self, status: int, cause: str) -> None:
        self.status = status
        self.over.set()
