"""Starts the real engines, and sees that no process or scratch file outlives them."""

from __future__ import annotations

import contextlib
import functools
import os
import platform
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

import bisect_trt
from bisect_trt.diagnose.problem import Problem, Session
from bisect_trt.engines.budget import DEFAULT_BUILD_TIMEOUT, Budget
from bisect_trt.engines.candidate import WorkerEngine
from bisect_trt.engines.capacity import workers_that_fit
from bisect_trt.engines.custom import Candidate, CustomEngine
from bisect_trt.engines.discovery import choose_candidate
from bisect_trt.engines.journal import DEFAULT_BYTES, Journal, default_folder
from bisect_trt.engines.keys import digest_of
from bisect_trt.engines.oracle import Engines
from bisect_trt.engines.reference.remote import RemoteReference
from bisect_trt.engines.store import Store
from bisect_trt.errors import InputError
from bisect_trt.experiment import EngineInfo
from bisect_trt.inputs.trtexec import parse_size
from bisect_trt.request import Request
from bisect_trt.scratch import scratch_folder
from bisect_trt.trial.context import SearchOptions

CHANGE_RESULTS = ("NVIDIA_TF32_OVERRIDE", "LD_LIBRARY_PATH", "LD_PRELOAD")


@dataclass(frozen=True)
class Equipment:
    request: Request
    scratch: Path
    log: Path
    budget: Budget
    reference: RemoteReference
    _stack: contextlib.ExitStack

    def session(self, python: str | None = None, own: Candidate | None = None) -> Session:
        """Starts a candidate. It loads in the background until it is first used."""
        request = self.request
        python = python or sys.executable
        options = SearchOptions(
            request.strategy == "binary", request.max_marks, rebuilds=request.rebuilds
        )
        # Nothing tells when a user's own engine has changed, so its answers are not journalled.
        engines = Engines(CustomEngine(own), self.budget) if own else self._engines(python)
        return Session(engines, self.reference.bind, self.scratch, options, python)

    def _engines(self, python: str) -> Engines:
        request = self.request
        name = choose_candidate(request.candidate, python)

        def start() -> WorkerEngine:
            engine = WorkerEngine(name, python, self.scratch, self.log, self.budget)
            self._stack.callback(engine.close)
            return engine

        engine = start()
        journal = None if request.no_journal else self._journal(engine, python)
        spares = [start() for _ in range(_workers(request, name) - 1)]
        engines = Engines(engine, self.budget, journal, self.scratch, spares)
        self._stack.callback(engines.dismiss_spares)
        return engines

    def _journal(self, engine: WorkerEngine, python: str) -> Journal:
        request = self.request

        def scope() -> str:
            info = engine.info
            return digest_of(
                (info.name, info.version, info.gpu, info.driver, platform.machine()),
                (request.reference, self.reference.describe()["version"]),
                os.path.abspath(python),
                [os.environ.get(name) for name in CHANGE_RESULTS],
            )

        size = parse_size(request.journal_size) if request.journal_size else DEFAULT_BYTES
        journal = Journal(Store(request.journal or default_folder(), size), functools.cache(scope))
        self._stack.callback(journal.close)
        return journal

    def environment(self, session: Session) -> dict[str, str]:
        engine = session.engines.engine.info
        reference = self.reference.describe()["version"]
        described = {
            "candidate": f"{engine.name} {engine.version}".strip(),
            "reference": f"onnxruntime {reference} ({self.request.reference})",
            "gpu": engine.gpu,
            "driver": engine.driver,
            "onnx": onnx.__version__,
            "python": platform.python_version(),
            "platform": f"{platform.system()} {platform.machine()}",
            "bisect_trt": bisect_trt.__version__,
        }
        return {key: value for key, value in described.items() if value}


def _workers(request: Request, engine: str) -> int:
    """Only TensorRT-RTX builds on the CPU alone, with kernels that no timing picks."""
    if request.workers is not None:
        return request.workers
    if engine != "tensorrt-rtx" or request.max_builds or len(request.python) > 1:
        return 1
    return workers_that_fit(request.model)


def budget_of(request: Request) -> Budget:
    return Budget(
        request.max_builds, request.time_limit, request.build_timeout or DEFAULT_BUILD_TIMEOUT
    )


@contextlib.contextmanager
def equip(request: Request, budget: Budget, log: Path | None = None) -> Iterator[Equipment]:
    with contextlib.ExitStack() as stack:
        scratch = stack.enter_context(scratch_folder())
        log = log or scratch / "engine.log"
        reference = RemoteReference(request.reference, scratch, log, budget)
        stack.callback(reference.close)
        yield Equipment(request, scratch, log, budget, reference, stack)


def unsupported_settings(problem: Problem, info: EngineInfo) -> list[str]:
    """The flags that this candidate has no counterpart for."""
    config, engine = problem.config, info.name
    if problem.engine_file and not info.saves_plans:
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
