"""A model that stands alone with its inputs, and the gate that says whether it still fails."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import onnx

from bisect_trt.bundle.constraints import config_for
from bisect_trt.core.experiment import Experiment, Profile, Status
from bisect_trt.diagnose.classify.saved_file import FileFault
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reduce.failures import Failure
from bisect_trt.graph import weights
from bisect_trt.graph.extract import DEFINITIONS, extract
from bisect_trt.graph.index import Graph
from bisect_trt.graph.interface_types import retype_interface
from bisect_trt.graph.load import prepare
from bisect_trt.graph.rename import rename_tensors
from bisect_trt.graph.saved import with_changes
from bisect_trt.session.start import Session
from bisect_trt.thresholds import CLEAR_EXCESS
from bisect_trt.trial import Observation, Trial


@dataclass(frozen=True, eq=False)
class Reproducer:
    model: onnx.ModelProto
    feeds: Mapping[str, np.ndarray]
    profiles: tuple[Profile, ...]
    provider_options: tuple[tuple[str, str], ...] = ()

    def copy(self) -> onnx.ModelProto:
        return onnx.ModelProto.FromString(self.model.SerializeToString())

    def renamed(self, new_name: Callable[[str], str]) -> Reproducer:
        model = self.copy()
        rename_tensors(model, new_name)
        return replace(
            self,
            model=model,
            feeds={new_name(name): value for name, value in self.feeds.items()},
            profiles=tuple(
                {new_name(name): span for name, span in p.items()} for p in self.profiles
            ),
        )


def lift(trial: Trial, fault: Fault, *, anonymous: bool) -> Reproducer:
    """Takes a cut out of the user's model, weights and all. A fault of the file needs the file."""
    graph, folder = trial.graph, trial.graph.weights_folder
    if graph.saved and isinstance(fault, FileFault):
        # Functions are not anonymised, so an anonymous bundle gets them inlined.
        inlined = [c for c in graph.saved.changes if anonymous and c.kind == "functions"]
        model, folder = with_changes(graph.saved, inlined, graph), graph.saved.data_folder
        retype_interface(model, dict(trial.experiment.config.interface_types))
    else:
        model = extract(graph, trial.experiment).model
    for tensor in filter(weights.is_external, weights.model_tensors(model)):
        weights.embed(tensor, folder)
    like = trial.experiment
    return Reproducer(model, like.feeds, like.profiles, like.config.provider_options)


class Gate:
    """Accepts a changed reproducer only if it is valid and fails as the fault does."""

    def __init__(self, fault: Fault, source: Trial, session: Session) -> None:
        self._source = source
        self._as_file = isinstance(fault, FileFault)
        self._external: set[int] = set()  # The weights that have to be external, by position.
        if self._as_file and (saved := source.graph.saved):
            model = with_changes(saved, (), source.graph)
            places = enumerate(weights.model_tensors(model))
            self._external = {place for place, tensor in places if weights.is_external(tensor)}
        self._session = session
        self._reference_runs = not source.expected.survey.gaps
        observed = source.observe()
        self._failure = (
            Failure.of(source.graph, observed.outcome) if observed.outcome.failed else None
        )
        self._states = {wrong.comparison.state for wrong in observed.symptom.wrong.values()}
        # Every attempt on a hang costs a whole deadline.
        hangs = observed.outcome.status is Status.TIMEOUT
        needs_cache = source.experiment.keeps_cache  # A timing cache is only for these sizes.
        self.can_shrink = (
            fault.cut is not None and self._reference_runs and not hangs and not needs_cache
        )

    def trial(self, reproducer: Reproducer) -> Trial:
        graph = self._graph(reproducer.copy())
        context = self._session.context(graph, self._source.listener)
        like = self._source.experiment
        config = config_for(graph, self._source, as_file=self._as_file)
        experiment = Experiment(
            frozenset(range(len(graph.nodes))),
            graph.outputs,
            reproducer.feeds,
            config=replace(config, provider_options=reproducer.provider_options),
            profiles=reproducer.profiles,
            profile=like.profile,
            build_only=like.build_only,
            specialized=like.specialized,
            form=like.form,
            keeps_cache=like.keeps_cache,
        )
        return Trial(context, experiment, repeats=self._source.repeats)

    def _graph(self, model: onnx.ModelProto) -> Graph:
        scratch, functions = self._session.scratch, self._source.graph.model.functions
        beside = [function for function in functions if function.domain == DEFINITIONS]
        if not self._as_file:
            model.functions.extend(beside)
            return Graph(model, scratch)
        path = Path(tempfile.mkdtemp(dir=scratch), "model.onnx")
        file = weights.WeightFile(path.with_name("weights.bin"))
        for place, tensor in enumerate(weights.model_tensors(model)):
            if place in self._external:
                file.move_out(tensor)
        path.write_bytes(model.SerializeToString())
        plugins = {function.name for function in functions}
        return prepare(model, path, scratch, plugins=plugins, definitions=beside)

    def runs(self, reproducer: Reproducer) -> bool:
        """On the reference, unless that could not run the fault's own model either."""
        return not (self._reference_runs and self.trial(reproducer).expected.survey.gaps)

    def __call__(self, reproducer: Reproducer) -> Observation | None:
        trial = self.trial(reproducer)
        if self._reference_runs and trial.expected.survey.gaps:
            return None
        observed = trial.observe()
        if self._failure is not None:
            return observed if self._failure.shown_by(trial.graph, observed.outcome) else None
        found = [wrong.comparison for wrong in observed.symptom.wrong.values()]
        clear = any(c.state in self._states and c.excess >= CLEAR_EXCESS for c in found)
        return observed if clear else None
