"""Answers experiments from one engine: builds only when it must, counts, and remembers."""

from __future__ import annotations

import copy
import dataclasses
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path

from bisect_trt.engines import keys
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.builder import Answer, Builder, Job, Spare
from bisect_trt.engines.engine import Build, Engine
from bisect_trt.engines.journal import Journal, is_repeat, is_settled
from bisect_trt.engines.probes import probe_rounding
from bisect_trt.errors import BisectError
from bisect_trt.experiment import BuildConfig, Experiment, Form, Outcome, Status
from bisect_trt.graph import precision
from bisect_trt.graph.annotations import drop_annotations
from bisect_trt.graph.extract import extract, is_whole
from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import WeightFile, all_tensors, embed, external_files, location_of
from bisect_trt.numerics.evaluation import Rounding


class Engines:
    """One engine and one budget, shared by the oracles of any number of graphs.

    `spares` are more of the same engine. They only ever save time: an answer of theirs that the
    state of the machine could have decided is thrown away.
    """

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
        self._spares = [Spare(spare, journal, scratch) for spare in spares]
        self._prefetched: dict[str, Future[Answer]] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._roundings: dict[str, Rounding] = {}

    def oracle(self, graph: Graph, weights: WeightFile | None = None) -> GraphOracle:
        """`weights` lies in the graph's own weights folder, and takes converted weights."""
        return GraphOracle(self, graph, weights)

    def rounding(self, config: BuildConfig) -> Rounding:
        """Probed once for each set of flags. That build is kept in the journal, and not counted."""
        info, config = self.engine.info, config.unconstrained()
        config = config.but(timing_cache="", plugins=(), dynamic_plugins=0, interface_types=())
        if not info.probed or info.cannot_run or config.precision:
            return Rounding()
        if (key := repr(config)) not in self._roundings:
            aside = copy.copy(self)
            aside.budget = dataclasses.replace(self.budget, max_builds=None)
            aside._on_build = lambda *built: None
            self._roundings[key] = probe_rounding(aside.oracle, info, config)
        return self._roundings[key]

    @property
    def has_idle_spare(self) -> bool:
        return any(spare.idle for spare in self._spares) and self.engine.info.repeatable_builds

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

        answer = self._from_spare(job) or self._main.answer(job, self.budget.spend_build)
        if answer.outcome.status is Status.OUT_OF_MEMORY and self._spares:
            self.dismiss_spares()
            answer = self._main.answer(job, self.budget.spend_build)
        self.budget.runs += answer.ran * answer.outcome.runs
        key = job.key if answer.ran else job.engine_key
        if answer.outcome.status is not Status.OUT_OF_MEMORY and not experiment.timed:
            self._remember(key, answer.outcome)
        if journal:
            journal.keep(key, answer.outcome)
        if answer.built:
            self._on_build(experiment, answer.outcome, answer.seconds)
        return answer.outcome

    def prefetch(self, job: Job) -> None:
        """Starts on the job now, if a spare is idle and nothing else would answer it."""
        for key in (job.engine_key, job.key):
            if key in self._outcomes or key in self._prefetched:
                return
            if self.journal and self.journal.has(key):
                return
        spare = next((spare for spare in self._spares if spare.idle), None)
        if spare is not None and self._main.holds != job.engine_key:
            self._prefetched[job.key] = spare.begin(job)
            self.budget.unused_builds += 1

    def dismiss_spares(self) -> None:
        spares, self._spares = self._spares, []
        self._prefetched.clear()
        for spare in spares:
            spare.close()

    def _from_spare(self, job: Job) -> Answer | None:
        prefetched = self._prefetched.pop(job.key, None)
        future = prefetched or next(
            (s.begin(job) for s in self._spares if s.idle and s.holds == job.engine_key), None
        )
        if future is None:
            return None
        try:
            answer = future.result()
        except BisectError:
            return None
        if not is_settled(answer.outcome):
            return None
        self.budget.unused_builds -= prefetched is not None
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

    def prefetch(self, experiment: Callable[[], Experiment | None]) -> None:
        if self._engines.has_idle_spare and (wanted := experiment()) is not None:
            self._engines.prefetch(self._job(wanted)[0])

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
        return self._as_saved(build, converted), part.outputs

    def _as_saved(self, build: Build, converted: bool) -> Build:
        """Comes as close to the user's file as the experiment asks and allows."""
        graph, saved, experiment = self._graph, self._graph.saved, build.experiment
        if saved is None or experiment.form is Form.COPY:
            return build
        if experiment.form is Form.FILE and not converted and is_whole(graph, experiment):
            if experiment.changes is None:
                return dataclasses.replace(build, file=saved.path, weights_folder=saved.path.parent)
            model = saved.with_changes(experiment.changes, graph)
            return dataclasses.replace(build, model=model, weights_folder=saved.data_folder)
        for change in experiment.changes or ():
            if change.kind in ("stale annotations", "annotations"):
                drop_annotations(build.model.graph, change.names, graph)
        for tensor in all_tensors(build.model.graph) if saved.moved_to else ():
            if location_of(tensor) == saved.moved_to:
                embed(tensor, graph.weights_folder)
        return build


def weights_digest(graph: Graph) -> str:
    files = external_files(graph.model.graph)
    return keys.digest_of([keys.file_digest(graph.weights_folder / name) for name in files])


def _recipe(experiment: Experiment) -> dict[str, object]:
    """Equal for two experiments only if they differ in no more than which run they are.

    Tensors go by identity, which holds since the latest job keeps them alive.
    """
    tensors = {"feeds": id(experiment.feeds), "constants": id(experiment.constants)}
    return {**vars(experiment), **tensors, "runs": 1, "seconds": 0.0}
