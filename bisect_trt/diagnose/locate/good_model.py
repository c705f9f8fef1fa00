"""`--good`: starts from the difference between a model and an export of it that works."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator
from dataclasses import dataclass

from bisect_trt.core.experiment import Layer, Status
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.locate.lead import Lead
from bisect_trt.diagnose.locate.triggers import heads_of
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.graph.match import difference
from bisect_trt.trial import Trial

_MOST_DIFFERING_NODES = 24


@dataclass(frozen=True)
class GoodModel:
    """How an export that works differs from the faulty one, whose names these all are."""

    layers: tuple[Layer, ...] = ()
    extra_outputs: tuple[str, ...] = ()  # Outputs that only the faulty model has.
    own_nodes: frozenset[int] = frozenset()  # Nodes that only the faulty model has.
    taps: tuple[str, ...] = ()  # Tensors that the outputs which make it right hang on.
    curing_outputs: tuple[str, ...] = ()  # Those outputs, by the good model's names.

    def leads(self, trial: Trial, triggers: list[str]) -> Iterator[Lead]:
        """A triggering output, or the good model, points at where two engines part."""
        graph, heads = trial.graph, heads_of(trial, triggers)
        if not triggers and not self.extra_outputs:
            heads = set(self.own_nodes & trial.nodes)
        taps = [*self.taps, *triggers, *graph.read_by(heads)]
        nodes = heads | {graph.producer[name] for name in taps if name in graph.producer}
        nodes.update(reader for name in self.taps for reader in graph.consumers.get(name, ()))
        nodes = (nodes & trial.nodes) - graph.derived
        if 0 < len(nodes) <= _MOST_DIFFERING_NODES:
            yield Lead(frozenset(nodes), growth=int(bool(self.taps)))


def study_good_model(trial: Trial, problem: Problem) -> GoodModel:
    graph, good = trial.graph, problem.good
    if good is None or not set(graph.inputs) <= set(trial.experiment.feeds):
        return GoodModel()
    trial.listener.step("compare with the good model")
    same_names = set(graph.inputs) == set(good.inputs)
    rename = dict(zip(graph.inputs, graph.inputs if same_names else good.inputs, strict=True))
    feeds = {rename[name]: trial.experiment.feeds[name] for name in graph.inputs}
    profiles = tuple({rename[n]: span for n, span in p.items()} for p in problem.profiles)
    model = WholeModel(
        trial.context.for_graph(good, trial.listener),
        dataclasses.replace(problem, profiles=profiles),
    )
    theirs = model.trial(feeds, trial.experiment.profile)
    observation = theirs.observe()
    if observation.outcome.failed or observation.symptom:
        trial.listener.warn(notes.GOOD_MODEL_WRONG)
        return GoodModel()

    apart = difference(graph, good)

    def our_name(node: str) -> str:
        twin = apart.twins.get(good.writes[good.index[node]][0]) if node in good.index else None
        return graph.nodes[graph.producer[twin]].name if twin in graph.producer else f"{node}'"

    layers = tuple(
        dataclasses.replace(layer, nodes=tuple(map(our_name, layer.nodes)))
        for layer in observation.outcome.layers
    )
    studied = GoodModel(layers, apart.extra_outputs, apart.own_nodes)
    shared = [name for name in good.outputs if name not in apart.missing_outputs]
    if not shared or not apart.missing_outputs or apart.extra_outputs:
        return studied

    def right_with(extra: list[str]) -> bool:
        observed = theirs.observe(outputs=(*shared, *extra))
        return observed.outcome.status in (Status.RAN, Status.BUILT) and not observed.symptom

    if right_with([]):
        return studied
    curing = minimal_subset(apart.missing_outputs, right_with)
    heads = good.ancestors(curing, stop=apart.twins)
    taps = [apart.twins[n] for n in (*curing, *good.read_by(heads)) if n in apart.twins]
    marks = tuple(name for name in taps if name in graph.producer and graph.can_mark(name))
    return dataclasses.replace(studied, taps=marks, curing_outputs=tuple(curing))
