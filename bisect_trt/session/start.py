"""Starts the real engines, and sees that no process outlives them."""

from __future__ import annotations

import contextlib
import functools
import platform
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import onnx

import bisect_trt
from bisect_trt.core.experiment import EngineInfo
from bisect_trt.core.options import Request, parse_size
from bisect_trt.definitions.reference import whole_with_definitions, with_definitions
from bisect_trt.diagnose.record import Record
from bisect_trt.engines.absent import AbsentEngine
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.candidate import WorkerEngine
from bisect_trt.engines.capacity import free_memory, in_memory, workers_that_fit
from bisect_trt.engines.custom import Candidate, CustomEngine
from bisect_trt.engines.discovery import choose_candidate
from bisect_trt.engines.host import HERE, Host
from bisect_trt.engines.journal import DEFAULT_BYTES, Journal, default_folder
from bisect_trt.engines.keys import digest_of
from bisect_trt.engines.oracle import Engines
from bisect_trt.engines.reference.remote import RemoteReference
from bisect_trt.engines.store import Store
from bisect_trt.engines.table import ENGINES
from bisect_trt.engines.via.host import reach
from bisect_trt.errors import UnfitError
from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import WeightFile
from bisect_trt.inputs.trtexec import parse_trtexec
from bisect_trt.numerics.evaluation import Reference, WholeReference
from bisect_trt.quantisation.study import Study
from bisect_trt.system.memory import Memory
from bisect_trt.trial.context import Context, Listener, SearchOptions

CHANGE_RESULTS = ("NVIDIA_TF32_OVERRIDE", "LD_LIBRARY_PATH", "LD_PRELOAD")


@dataclass(frozen=True)
class Session:
    """One candidate and the reference, running, with the folder that they work in."""

    engines: Engines
    reference: Callable[[Graph, int], Reference]
    scratch: Path
    options: SearchOptions = SearchOptions()  # noqa: RUF009
    python: str = ""  # The candidate's interpreter.
    describe_reference: Callable[[], str] = str
    host: Host = HERE  # Where the candidate runs.
    whole_reference: WholeReference | None = None
    studies: dict[Graph, Study] = field(default_factory=dict)  # `fix` goes on with that of `run`.

    @property
    def engine(self) -> EngineInfo:
        return self.engines.engine.info

    def context(self, graph: Graph, listener: Listener) -> Context:
        oracle = self.engines.oracle(graph, self.weight_file(graph, "converted.bin"))
        reference = self.reference(graph, self.engine.float32_bits)
        shared = self.options, self.engines.budget.deadline, self.context, self.engines.rounding
        return Context(graph, oracle, reference, self.engine, listener, *shared)

    def weight_file(self, graph: Graph, name: str) -> WeightFile | None:
        """Beside the graph's weights, unless those are in a folder of the user's."""
        ours = graph.weights_folder.is_relative_to(self.scratch.resolve())
        return WeightFile(graph.weights_folder / name) if ours else None

    def environment(self) -> dict[str, str]:
        described = {
            "candidate": f"{self.engine.name} {self.engine.version}".strip(),
            "reference": self.describe_reference(),
            "gpu": self.engine.gpu,
            "driver": self.engine.driver,
            "onnx": onnx.__version__,
            "python": platform.python_version(),
            "platform": self.host.platform(),
            "bisect_trt": bisect_trt.__version__,
        }
        return {key: value for key, value in described.items() if value}


def start_sessions(
    request: Request,
    record: Record,
    scratch: Path,
    stack: contextlib.ExitStack,
    log: Path | None = None,
    own: Candidate | None = None,
) -> list[Session]:
    """One for each interpreter. They load in the background, and `stack` ends them."""
    log_file, budget = log or scratch / "engine.log", record.budget
    if budget.memory.given and in_memory(scratch):
        record.warn(
            "TMPDIR is in memory, so scratch files take memory beyond --max-memory. "
            "Point TMPDIR at a disk."
        )
    pasted = parse_trtexec(request.trtexec, request.model).options
    device = {**pasted, **request.changes()}.get("device", 0)
    reference = RemoteReference(request.reference, scratch, log_file, budget)
    stack.callback(reference.close)
    host = (
        HERE if own else stack.enter_context(reach(request.via, request.python, budget.check_time))
    )

    def engines(python: str) -> Engines:
        if own:  # Nothing tells when a user's own engine has changed, so it has no journal.
            return Engines(CustomEngine(own), budget, on_build=record.built)
        name = choose_candidate(request.candidate, python, host)
        main, *spares = (
            stack.enter_context(
                contextlib.closing(
                    WorkerEngine(name, python, scratch, log_file, budget, host, device)
                )
            )
            for _ in range(_workers(request, name, budget.memory))
        )
        journal = None if request.no_journal else _journal(request, main, python, host, reference)
        if journal:
            stack.callback(journal.close)
        started = Engines(main, budget, journal, scratch, spares, record.built)
        stack.callback(started.close)
        if not request.via:
            stack.callback(_warn_if_over, main, record)
        return started

    described = functools.partial(_describe, reference, request)
    binary, pythons = request.strategy == "binary", dict.fromkeys(request.python or [host.python])
    options = SearchOptions(binary, request.max_marks, request.rebuilds, budget.memory)
    bind, whole = with_definitions(reference.bind), whole_with_definitions(reference.whole)
    return [Session(engines(p), bind, scratch, options, p, described, host, whole) for p in pythons]


def start_reference_alone(
    request: Request, record: Record, scratch: Path, stack: contextlib.ExitStack, why: UnfitError
) -> Session:
    reference = RemoteReference(request.reference, scratch, scratch / "log", record.budget)
    stack.callback(reference.close)
    described = functools.partial(_describe, reference, request)
    engines = Engines(AbsentEngine(why), record.budget)
    options = SearchOptions(memory=record.budget.memory)
    bind = with_definitions(reference.bind)
    return Session(engines, bind, scratch, options, describe_reference=described)


def _warn_if_over(engine: WorkerEngine, record: Record) -> None:
    if excess := record.budget.memory.exceeded_by(engine.peak):
        record.warn(excess)


def _describe(reference: RemoteReference, request: Request) -> str:
    return f"onnxruntime {reference.describe()['version']} ({request.reference})"


def budget_of(request: Request) -> Budget:
    given = request.max_memory is not None
    limit = free_memory() if request.max_memory is None else parse_size(request.max_memory)
    budget = Budget(request.max_builds, request.time_limit, memory=Memory(limit, given))
    if request.build_timeout:  # The user's own deadline holds for every cut, however small.
        budget.build_timeout = budget.small_cut_timeout = request.build_timeout
    return budget


def _journal(
    request: Request, main: WorkerEngine, python: str, host: Host, reference: RemoteReference
) -> Journal:
    def scope() -> str:
        return digest_of(
            (
                main.info.name,
                main.info.version,
                main.info.gpu,
                main.info.driver,
                platform.machine(),
            ),
            (request.reference, reference.describe()["version"]),
            *host.identity(python, CHANGE_RESULTS),
        )

    size = parse_size(request.journal_size) if request.journal_size else DEFAULT_BYTES
    return Journal(Store(request.journal or default_folder(), size), functools.cache(scope))


def _workers(request: Request, engine: str, memory: Memory) -> int:
    if request.via:  # We know only our own memory.
        return request.workers or 1
    if request.workers and not memory.given:
        return request.workers
    alone = request.max_builds or request.python[1:] or not ENGINES[engine].builds_side_by_side
    return workers_that_fit(request.model, memory.limit, request.workers or (1 if alone else 0))
