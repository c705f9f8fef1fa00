"""Answers experiments from one engine: builds only when it must, counts, and remembers."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from pathlib import Path
from typing import Any, TypeVar

from onnx import TensorProto

from bisect_trt.core.experiment import BuildConfig, Experiment, Form, Outcome, Status
from bisect_trt.engines import keys
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.builder import Answer, Builder, Job
from bisect_trt.engines.engine import Build, Engine
from bisect_trt.engines.journal import Journal, is_repeat
from bisect_trt.engines.probes import probe_rounding, probe_wide_sums
from bisect_trt.engines.spares import Spares
from bisect_trt.graph import precision
from bisect_trt.graph.annotations import drop_annotations
from bisect_trt.graph.extract import extract, is_whole
from bisect_trt.graph.index import Graph
from bisect_trt.graph.saved import with_changes
from bisect_trt.graph.weights import WeightFile, all_tensors, embed, external_files, location_of
from bisect_trt.numerics.evaluation import Rounding
from bisect_trt.numerics.noise import PRODUCTS

_Found = TypeVar("_Found")


class Engines:
    """One engine and one budget, shared by the oracles of any number of graphs."""

    def __init__(
        self,
        engine: Engine,
        budget: Budget,
        journal: Journal | None = None,
        scratch: Path | None = None,
        spares: Sequence[Engine] = (),
        on_build: Callable[[Experiment, Outcome, float], None] = lambda *built: None,
    ) -> None:
        self.engine = engine
        self.budget = budget
        self.journal = journal
        self._on_build = on_build
        self._main = Builder(engine, journal, scratch)
        self._spares = Spares([Builder(each, journal, scratch, self._main) for each in spares])
        self._begun: dict[str, Future[Answer]] = {}  # By the main worker.
        self._outcomes: dict[str, Outcome] = {}
        self._probes: dict[object, Any] = {}

    def oracle(self, graph: Graph, weights: WeightFile | None = None) -> GraphOracle:
        """`weights` lies in the graph's own weights folder, and takes converted weights."""
        return GraphOracle(self, graph, weights)

    def rounding(self, graph: Graph, config: BuildConfig) -> Rounding:
        """Probed once for each set of flags. The journal keeps those builds. None is counted."""
        info, lowered = self.engine.info, config.precision
        if not info.probed or info.cannot_run:
            return Rounding()
        config = config.unconstrained().but(precision="", also_bf16=False, interface_types=())
        config = config.but(timing_cache="", plugins=(), dynamic_plugins=0)
        rounding = Rounding() if lowered else self._probed(probe_rounding, config)
        if _has_half_products(graph, lowered):
            return dataclasses.replace(rounding, wide_sums=self._probed(probe_wide_sums, config))
        return rounding

    def _probed(self, probe: Callable[..., _Found], config: BuildConfig) -> _Found:
        if (key := (probe, repr(config))) not in self._probes:
            uncounted = copy.copy(self)
            uncounted.budget = dataclasses.replace(self.budget, max_builds=None)
            uncounted._on_build = lambda *built: None
            self._probes[key] = probe(uncounted.oracle, self.engine.info, config)
        return self._probes[key]

    @property
    def has_spares(self) -> bool:
        return bool(self._spares) and self.engine.info.repeatable_builds

    def answer(self, job: Job) -> Outcome:
        known = self._outcomes.get(job.engine_key) or self._outcomes.get(job.key)
        if known is not None:
            return known
        experiment = job.build.experiment
        journal = None if is_repeat(experiment) else self.journal
        if journal and (known := journal.outcome(job.engine_key) or journal.outcome(job.key)):
            self.budget.recalled += 1
            self._remember(job.key, known)
            return known

        if not self._main.idle and job.key not in self._begun:
            self._spares.offer(job, self.budget)
        with self.budget.busy("run" if self._main.holds == job.engine_key else "build"):
            answer = self._spares.answer(job, self.budget) or self._from_main(job)
            if answer.outcome.status is Status.OUT_OF_MEMORY and self._spares:
                self._spares.dismiss()
                answer = self._from_main(job)
        if answer.ran:
            self.budget.runs += answer.outcome.runs
        key = job.key if answer.ran else job.engine_key
        if answer.outcome.status is not Status.OUT_OF_MEMORY and not experiment.timed:
            self._remember(key, answer.outcome)
        if journal:
            journal.keep(key, answer.outcome)
        if answer.built:
            self._on_build(experiment, answer.outcome, answer.seconds)
        return answer.outcome

    def begin(self, job: Job) -> bool:
        """Has the main worker start on the job, unless the answer is known."""
        if not self._main.idle or self._is_known(job):
            return False
        self._begun[job.key] = self._main.begin(job)
        return True

    def prefetch(self, jobs: Iterable[Job]) -> None:
        """In this order, as spares come free, and in place of those that still wait."""
        self._spares.forget()
        if not self.has_spares or self._begun_has_failed:
            return
        for job in jobs:
            if not self._is_known(job):
                self._spares.offer(job, self.budget)

    def close(self) -> None:
        with ThreadPoolExecutor() as threads:  # At once, since spares may wait for the main run.
            closing = threads.submit(self._main.close)
            self._spares.dismiss()
        closing.result()

    @property
    def _begun_has_failed(self) -> bool:
        """As when the parser refuses the model. What was likely to follow then does not."""
        ended = (each for each in self._begun.values() if each.done())
        return any(each.exception() or each.result().outcome.failed for each in ended)

    def _is_known(self, job: Job) -> bool:
        return self._main.holds == job.engine_key or any(
            key in self._outcomes or (self.journal and self.journal.has(key))
            for key in (job.engine_key, job.key)
        )

    def _from_main(self, job: Job) -> Answer:
        wait(self._begun.values())
        if job.key not in self._begun:
            return self._main.answer(job, self.budget.spend_build)
        answer = self._begun.pop(job.key).result()
        if answer.built:
            self.budget.spend_build()
        return answer

    def _remember(self, key: str, outcome: Outcome) -> None:
        self._outcomes[key] = outcome
        sizes = {key: kept.size for key, kept in self._outcomes.items()}
        while sum(sizes.values()) > self.budget.memory.held and len(sizes) > 1:
            largest = max((other for other in sizes if other != key), key=sizes.__getitem__)
            if not sizes[largest]:
                break
            del sizes[largest], self._outcomes[largest]


class GraphOracle:
    """Turns one graph's experiments into jobs for the engines."""

    def __init__(self, engines: Engines, graph: Graph, weights: WeightFile | None) -> None:
        self._engines = engines
        self._graph = graph
        self._convert = precision.weight_converter(graph, weights)
        self._weights = weights_digest(graph) if engines.journal else str(graph.weights_folder)
        self._latest: tuple[object, Job, Mapping[str, str]] | None = None

    def __call__(self, experiment: Experiment) -> Outcome:
        self._engines.budget.check_time()
        job, names = self._job(experiment)
        outcome = self._engines.answer(job)
        tensors = {names.get(name, name): value for name, value in outcome.tensors.items()}
        return dataclasses.replace(outcome, tensors=tensors)

    def begin(self, experiment: Experiment) -> bool:
        return self._engines.has_spares and self._engines.begin(self.job(experiment))

    def prefetch(self, experiments: Iterable[Experiment]) -> None:
        self._engines.prefetch(map(self.job, experiments))

    def job(self, experiment: Experiment) -> Job:
        return self._job(experiment)[0]

    def _job(self, experiment: Experiment) -> tuple[Job, Mapping[str, str]]:
        # Repeated runs would otherwise each pay for a copy of the whole graph.
        recipe = _recipe(experiment)
        if self._latest is not None and self._latest[0] == recipe:
            _, earlier, names = self._latest
            build = dataclasses.replace(earlier.build, experiment=experiment)
            engine = earlier.engine_key
        else:
            build, names = self._build(experiment)
            engine = keys.engine_key(build, self._weights)
        job = Job(
            build, engine, engine if experiment.build_only else keys.run_key(engine, experiment)
        )
        self._latest = (recipe, job, names)
        return job, names

    def _build(self, experiment: Experiment) -> tuple[Build, Mapping[str, str]]:
        graph, config = self._graph, experiment.config
        part = extract(graph, experiment)
        by_flag = self._engines.engine.info.lowers_by_flag(config)
        wanted = precision.node_types(graph, experiment, lower=not by_flag)
        precision.retype(part.model, graph, wanted, self._convert)
        flag = config.precision if by_flag else ""
        widened = sorted(experiment.widened & experiment.nodes) if flag else ()
        build = Build(
            part.model,
            graph.weights_folder,
            experiment,
            flag,
            tuple(graph.nodes[index].name for index in widened),
            len(experiment.nodes) / max(len(graph.nodes), 1),
        )
        sets_types = by_flag and self._engines.engine.info.kind.takes_settings
        converted = bool(wanted or widened or (config.interface_types and not sets_types))
        return self._as_saved(build, converted=converted), part.outputs

    def _as_saved(self, build: Build, *, converted: bool) -> Build:
        """Comes as close to the user's file as the experiment asks and allows."""
        graph, saved, experiment = self._graph, self._graph.saved, build.experiment
        if saved is None or experiment.form is Form.COPY:
            return build
        if experiment.form is Form.FILE and not converted and is_whole(graph, experiment):
            if experiment.changes is None:
                return dataclasses.replace(build, file=saved.path, weights_folder=saved.path.parent)
            model = with_changes(saved, experiment.changes, graph)
            return dataclasses.replace(build, model=model, weights_folder=saved.data_folder)
        for change in experiment.changes or ():
            if change.kind in ("stale annotations", "annotations"):
                drop_annotations(build.model.graph, change.names, graph)
        if saved.moved_to:
            for tensor in all_tensors(build.model.graph):
                if location_of(tensor) == saved.moved_to:
                    embed(tensor, graph.weights_folder)
        return build


def _has_half_products(graph: Graph, lowered: str) -> bool:
    products = (node for node in graph.nodes if PRODUCTS.get(node.op_type) == "MatMul")
    return any(
        lowered == "fp16" or graph.element_type(node.output[0]) == TensorProto.FLOAT16
        for node in products
    )


def weights_digest(graph: Graph) -> str:
    files = external_files(graph.model.graph)
    return keys.digest_of([keys.large_file_digest(graph.weights_folder / name) for name in files])


def _recipe(experiment: Experiment) -> dict[str, object]:
    """Equal for two experiments only if they differ in no more than which run they are.

    Tensors go by identity, which holds since the latest job keeps them alive.
    """
    tensors = {"feeds": id(experiment.feeds), "constants": id(experiment.constants)}
    return {**vars(experiment), **tensors, "runs": 1, "seconds": 0.0}
