"""A model that stands alone with its inputs, and the gate that says whether it still fails."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import numpy as np
import onnx

from bisect_trt.diagnose.casebook import Case, Casebook
from bisect_trt.diagnose.problem import Workshop
from bisect_trt.experiment import Experiment, Profile, Status
from bisect_trt.graph import weights
from bisect_trt.graph.extract import extract
from bisect_trt.graph.index import Graph
from bisect_trt.graph.rename import rename_tensors
from bisect_trt.numerics.compare import CLEAR_EXCESS
from bisect_trt.search.failure import Failure
from bisect_trt.search.scene import Scene, Sighting


@dataclass(frozen=True, eq=False)
class Reproducer:
    model: onnx.ModelProto
    feeds: Mapping[str, np.ndarray]
    profiles: tuple[Profile, ...]

    def copy(self) -> onnx.ModelProto:
        return onnx.ModelProto.FromString(self.model.SerializeToString())

    def renamed(self, new_name: Callable[[str], str]) -> Reproducer:
        model = self.copy()
        rename_tensors(model, new_name)
        return Reproducer(
            model,
            {new_name(name): value for name, value in self.feeds.items()},
            tuple({new_name(name): span for name, span in p.items()} for p in self.profiles),
        )


def lift(scene: Scene) -> Reproducer:
    """Takes a cut out of the user's model, weights and all."""
    model = extract(scene.graph, scene.experiment).model
    for tensor in weights.all_tensors(model.graph):
        if weights.is_external(tensor):
            weights.embed(tensor, scene.graph.weights_folder)
    return Reproducer(model, scene.experiment.feeds, scene.experiment.profiles)


class Gate:
    """Accepts a changed reproducer only if it is valid and fails as the case does."""

    def __init__(self, case: Case, source: Scene, workshop: Workshop, book: Casebook) -> None:
        self._source = source
        self._workshop = workshop
        self._book = book
        self._valid = not source.truth.survey.gaps
        seen = source.observe()
        self._failure = Failure.of(source.graph, seen.outcome) if seen.outcome.failed else None
        self._states = {wrong.comparison.state for wrong in seen.symptom.wrong.values()}
        # Every attempt on a hang costs a whole deadline.
        self.can_shrink = (
            case.cut is not None and self._valid and seen.outcome.status is not Status.TIMEOUT
        )

    def scene(self, reproducer: Reproducer) -> Scene:
        graph = Graph(reproducer.copy(), self._workshop.scratch)
        lab = dataclasses.replace(
            self._workshop.lab(graph, self._book),
            runs_to_pass=self._source.lab.runs_to_pass,
            builds_to_pass=self._source.lab.builds_to_pass,
        )
        like = self._source.experiment
        experiment = Experiment(
            frozenset(range(len(graph.nodes))),
            graph.outputs,
            reproducer.feeds,
            config=like.config,
            profiles=reproducer.profiles,
            profile=like.profile,
            build_only=like.build_only,
            specialized=like.specialized,
        )
        return Scene(lab, experiment)

    def __call__(self, reproducer: Reproducer) -> Sighting | None:
        scene = self.scene(reproducer)
        if self._valid and scene.truth.survey.gaps:
            return None
        seen = scene.observe()
        if self._failure is not None:
            return seen if self._failure.shown_by(scene.graph, seen.outcome) else None
        found = [wrong.comparison for wrong in seen.symptom.wrong.values()]
        clear = any(c.state in self._states and c.excess >= CLEAR_EXCESS for c in found)
        return seen if clear else None
