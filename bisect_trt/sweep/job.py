"""One row, run as a command of its own, so that its crash or hang cannot harm another."""

from __future__ import annotations

import contextlib
import os
import signal
import subprocess
import sys
import threading
from dataclasses import dataclass
from pathlib import Path

import bisect_trt
from bisect_trt.core.options import parse_flags
from bisect_trt.engines.discovery import packages_of
from bisect_trt.engines.keys import digest_of, file_digest
from bisect_trt.engines.via.host import reach
from bisect_trt.errors import BisectError
from bisect_trt.session.sources import files_read
from bisect_trt.session.start import CHANGE_RESULTS
from bisect_trt.sweep.plan import Row
from bisect_trt.system.own_error import own_error
from bisect_trt.system.scratch import scratch_folder

_GRACE_SECONDS = 10
_ERROR = "bisect-trt: "  # The start of the line on which the command reports an error.
# The command ends when its standard input closes, as it does if the sweep is killed outright.
# On Windows, importing NumPy hangs while a thread reads a pipe that is standard input, so the pipe
# is moved aside. And there os.kill ends a process at once, with no time to stop its workers.
_TETHERED = """
import os, signal, sys, threading
tether = os.dup(0)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
def watch():
    os.read(tether, 1)
    if sys.platform == "win32":
        signal.raise_signal(signal.SIGTERM)
    else:
        os.kill(os.getpid(), signal.SIGTERM)
threading.Thread(target=watch, daemon=True).start()
sys.path[0] = sys.argv.pop(1)
from bisect_trt.cli.main import main
sys.exit(main())
"""


@dataclass(frozen=True)
class RowJob:
    folder: Path
    row: Row
    earlier_stamp: str = ""  # Of a finished result, which stands if nothing has changed since.


@dataclass(frozen=True)
class RowResult:
    stamp: str = ""
    findings: str = ""  # As JSON.
    error: str = ""
    unchanged: bool = False


class RowRunner:
    def __init__(self) -> None:
        self._running: set[subprocess.Popen[str]] = set()
        self._lock = threading.Lock()
        self._stopped = False
        self._machines: dict[tuple[str, str], object] = {}

    def run(self, job: RowJob, gpu: str | None = None) -> RowResult:
        try:
            return self._run(job, gpu)
        except OSError as error:
            return RowResult(
                error=f"Cannot run in {error.filename or job.folder}: {error.strerror}."
            )
        except Exception as error:
            return RowResult(error=str(own_error(error)))

    def _run(self, job: RowJob, gpu: str | None) -> RowResult:
        stamp = self._stamp(job)
        if stamp and stamp == job.earlier_stamp:
            return RowResult(stamp, unchanged=True)
        with scratch_folder() as folder:
            saved = folder / "row.json"
            model = os.path.join(os.curdir, job.row.model)
            status, said = self._command(job, [model, f"--json={saved}"], gpu)
            if said.startswith(_ERROR):
                return RowResult(error=said.removeprefix(_ERROR))
            if status not in (0, 1, 3) or not saved.exists():
                return RowResult(error=f"The run ended with status {status}: {said}")
            return RowResult(stamp, saved.read_text(encoding="utf-8"))

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            running = list(self._running)
        for process in running:
            assert process.stdin is not None
            process.stdin.close()
        for process in running:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(_GRACE_SECONDS)
            process.kill()

    def _command(self, job: RowJob, arguments: list[str], gpu: str | None) -> tuple[int, str]:
        """Its exit status, and its error, or else the last line that it wrote to standard error."""
        package = str(Path(__file__).parents[2])
        chosen = {} if gpu is None else {"CUDA_VISIBLE_DEVICES": gpu}
        with self._lock:
            if self._stopped:
                return -signal.SIGTERM, "the sweep was stopped"
            process = subprocess.Popen(
                [sys.executable, "-c", _TETHERED, package, "run", *arguments, *job.row.arguments()],
                cwd=job.folder,
                env={**os.environ, **chosen},
                stdin=subprocess.PIPE,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.PIPE,
                text=True,
                errors="replace",
            )
            self._running.add(process)
        with process:
            assert process.stderr is not None
            lines = process.stderr.read().splitlines()
            status = process.wait()
        self._running.discard(process)
        lines = [line for line in lines if line.startswith(_ERROR)] or lines
        return status, lines[-1] if lines else ""

    def _stamp(self, job: RowJob) -> str:
        """Changes with any file, flag, engine or GPU. Empty if one of them cannot be read."""
        row, folder = job.row, job.folder
        try:
            request = parse_flags(folder / row.model, row.arguments(), "The flags")
            if request.judge:  # We cannot tell when the code that a judge imports has changed.
                return ""
            here, there = request.python, []
            if request.via:
                here, there = (), list(request.python) or [""]
            pythons = [sys.executable, *(folder / p if os.sep in p else p for p in here)]
            return digest_of(
                bisect_trt.__version__,
                row.arguments(),
                [(file.name, file_digest(file)) for file in files_read(request, folder)],
                [os.environ.get(name) for name in CHANGE_RESULTS],
                [self._machine(str(python)) for python in pythons],
                *(self._machine(python, request.via, folder) for python in there),
            )
        except (BisectError, OSError, ValueError):
            return ""

    def _machine(self, python: str, via: str = "", folder: Path | None = None) -> object:
        if (python, via) not in self._machines:
            with reach(via, [python] if python else [], folder=folder) as host:
                found = (packages_of(python or host.python, host), host.gpu())
                variables = host.identity(python, CHANGE_RESULTS) if via else ()
            self._machines[python, via] = (*found, *variables)
        return self._machines[python, via]
