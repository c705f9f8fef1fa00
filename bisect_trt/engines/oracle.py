"""Answers experiments from one engine: builds only when it must, counts, and remembers."""

from __future__ import annotations

import dataclasses
import hashlib
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np

from bisect_trt.engines.budget import Budget
from bisect_trt.engines.engine import Build, Engine
from bisect_trt.experiment import Experiment, Oracle, Outcome, Status
from bisect_trt.graph import precision
from bisect_trt.graph.extract import extract
from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import WeightFile

_REMEMBERED_BYTES = 1 << 29


@dataclass(frozen=True)
class BuildEvent:
    experiment: Experiment
    outcome: Outcome
    seconds: float


class Bench:
    """One engine and one budget, shared by the oracles of any number of graphs."""

    def __init__(self, engine: Engine, budget: Budget) -> None:
        self.engine = engine
        self.budget = budget
        self.on_build: Callable[[BuildEvent], None] = lambda event: None
        self._loaded: tuple[str, Outcome] | None = None
        self._outcomes: dict[tuple[str, str], Outcome] = {}

    def oracle(self, graph: Graph, weights: WeightFile | None = None) -> Oracle:
        """`weights` lies in the graph's own weights folder, and takes converted weights."""
        convert = precision.weight_converter(graph, weights)

        def answer(experiment: Experiment) -> Outcome:
            self.budget.check_time()
            part = extract(graph, experiment)
            config = experiment.config
            by_flag = self.engine.info.lowers_by_flag(config)
            wanted = precision.node_types(graph, experiment, lower=not by_flag)
            precision.retype(part.model, graph, wanted, convert)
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
            outcome = self._answer(build)
            tensors = {part.outputs.get(name, name): v for name, v in outcome.tensors.items()}
            return dataclasses.replace(outcome, tensors=tensors)

        return answer

    def _answer(self, build: Build) -> Outcome:
        experiment = build.experiment
        engine_key = _engine_key(build)
        key = (engine_key, "" if experiment.build_only else _run_key(experiment))
        known = self._outcomes.get((engine_key, "")) or self._outcomes.get(key)
        if known is not None:
            return known

        start = time.monotonic()
        builds = self._loaded is None or self._loaded[0] != engine_key
        if builds:
            self.budget.spend_build()
            self._loaded = (engine_key, self.engine.build(build))
        assert self._loaded is not None
        outcome = built = self._loaded[1]
        if built.failed or experiment.build_only or self.engine.info.cannot_run:
            key = (engine_key, "")
        else:
            self.budget.runs += 1
            ran = self.engine.run(experiment.feeds, experiment)
            outcome = dataclasses.replace(ran, layers=built.layers)
        if outcome.failed:
            self._loaded = None
        self._remember(key, outcome)
        if builds:
            self.on_build(BuildEvent(experiment, outcome, time.monotonic() - start))
        return outcome

    def _remember(self, key: tuple[str, str], outcome: Outcome) -> None:
        if outcome.status is Status.OUT_OF_MEMORY:
            return
        self._outcomes[key] = outcome
        sizes = {key: _bytes(kept) for key, kept in self._outcomes.items()}
        while sum(sizes.values()) > _REMEMBERED_BYTES and len(sizes) > 1:
            largest = max((other for other in sizes if other != key), key=sizes.__getitem__)
            if not sizes[largest]:
                break
            del sizes[largest], self._outcomes[largest]


def _bytes(outcome: Outcome) -> int:
    return sum(v.nbytes for group in (outcome.tensors, outcome.unfused) for v in group.values())


def _engine_key(build: Build) -> str:
    experiment = build.experiment
    settings = (
        build.weights_folder,
        build.float32_nodes,
        experiment.config,
        _profile_key(experiment),
        experiment.unfused,
        experiment.build_only,
        experiment.engine_file,
        experiment.build_trial,
    )
    return hashlib.sha256(build.model.SerializeToString() + repr(settings).encode()).hexdigest()


def _profile_key(experiment: Experiment) -> list[object]:
    """Without a span an input is built for the size fed, and for its value if it may be a shape."""
    key: list[object] = []
    for profile in experiment.profiles or ({},):
        for name, value in experiment.feeds.items():
            span = profile.get(name)
            small = value.dtype.kind in "iu" and value.ndim < 2 and value.size <= 8
            held = small and not (span and span.values)
            key += [span or value.shape, value.tolist() if held else None]
    return key


def _run_key(experiment: Experiment) -> str:
    settings = (
        experiment.run_trial,
        experiment.profile,
        experiment.specialized,
    )
    return f"{settings}{_digest(experiment.feeds)}"


def _digest(tensors: Mapping[str, np.ndarray]) -> str:
    digest = hashlib.sha256()
    for name, value in tensors.items():
        digest.update(repr((name, value.dtype, value.shape)).encode())
        if value.dtype.kind == "O":
            digest.update(repr(value.tolist()).encode())
        else:
            digest.update(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
    return digest.hexdigest()
