"""Starts the real engines, and sees that no process or scratch file outlives them."""

from __future__ import annotations

import contextlib
import platform
import sys
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

import bisect_trt
from bisect_trt.diagnose.problem import Problem, Workshop
from bisect_trt.engines.budget import DEFAULT_BUILD_TIMEOUT, Budget
from bisect_trt.engines.candidate import WorkerEngine
from bisect_trt.engines.discovery import choose_candidate
from bisect_trt.engines.oracle import Bench
from bisect_trt.engines.reference.remote import RemoteReference
from bisect_trt.errors import InputError
from bisect_trt.request import Request
from bisect_trt.search.lab import Tactics


@dataclass(frozen=True)
class Equipment:
    request: Request
    scratch: Path
    log: Path
    budget: Budget
    reference: RemoteReference
    _stack: contextlib.ExitStack

    def workshop(self, python: str | None = None) -> Workshop:
        """Starts a candidate. It loads in the background until it is first used."""
        request = self.request
        python = python or sys.executable
        name = choose_candidate(request.candidate, python)
        engine = WorkerEngine(name, python, self.scratch, self.log, self.budget)
        self._stack.callback(engine.close)
        tactics = Tactics(
            request.strategy == "binary", request.max_marks, rebuilds=request.rebuilds
        )
        return Workshop(
            Bench(engine, self.budget), self.reference.bind, self.scratch, tactics, python
        )

    def environment(self, workshop: Workshop) -> dict[str, str]:
        engine = workshop.bench.engine.info
        reference = self.reference.describe()["version"]
        described = {
            "candidate": f"{engine.name} {engine.version}",
            "reference": f"onnxruntime {reference} ({self.request.reference})",
            "gpu": engine.gpu,
            "driver": engine.driver,
            "onnx": onnx.__version__,
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
            "bisect_trt": bisect_trt.__version__,
        }
        return {key: value for key, value in described.items() if value}


def budget_of(request: Request) -> Budget:
    return Budget(
        request.max_builds, request.time_limit, request.build_timeout or DEFAULT_BUILD_TIMEOUT
    )


@contextlib.contextmanager
def equip(request: Request, budget: Budget, log: Path | None = None) -> Iterator[Equipment]:
    with contextlib.ExitStack() as stack:
        folder = tempfile.TemporaryDirectory(prefix="bisect-trt-", ignore_cleanup_errors=True)
        scratch = Path(stack.enter_context(folder))
        log = log or scratch / "engine.log"
        reference = RemoteReference(request.reference, scratch, log, budget)
        stack.callback(reference.close)
        yield Equipment(request, scratch, log, budget, reference, stack)


def unsupported_settings(problem: Problem, engine: str) -> list[str]:
    """The flags that this candidate has no counterpart for."""
    config = problem.config
    if problem.engine_file and engine.startswith("onnxruntime"):
        raise InputError(
            "--engine needs TensorRT itself as the candidate.", "Leave out --candidate."
        )
    if config.provider_options and engine != "onnxruntime-tensorrt":
        raise InputError("--provider-option needs --candidate onnxruntime-tensorrt.", "Add that.")
    if engine != "onnxruntime-tensorrt":
        return []
    lacking = {
        "--no-tf32": not config.tf32,
        "--timing-cache": bool(config.timing_cache),
        "every profile but the first": len(problem.profiles) > 1,
    }
    return [flag for flag, asked in lacking.items() if asked]
