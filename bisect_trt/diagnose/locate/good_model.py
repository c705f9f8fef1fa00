"""`--good`: starts from the difference between a model and an export of it that works."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass

from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.problem import Problem, Session
from bisect_trt.diagnose.record import Record
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InputError
from bisect_trt.experiment import Layer, Status
from bisect_trt.graph.index import Graph
from bisect_trt.graph.match import difference
from bisect_trt.trial.trial import Trial


@dataclass(frozen=True)
class GoodModel:
    """All names are the faulty model's own."""

    layers: tuple[Layer, ...] = ()
    extra_outputs: tuple[str, ...] = ()  # Outputs that only the faulty model has.
    own_nodes: frozenset[int] = frozenset()  # Nodes that only the faulty model has.
    taps: tuple[str, ...] = ()  # Tensors that the outputs which make the sibling right hang on.
    remark: str = ""


def check_same_inputs(graph: Graph, good: Graph) -> None:
    types = [[v.type.tensor_type.elem_type for v in g.inputs.values()] for g in (graph, good)]
    if types[0] != types[1]:
        raise InputError(
            "The --good model does not take the same inputs as the model.",
            "Give another export of the same network.",
        )


def study_good_model(trial: Trial, problem: Problem, session: Session, record: Record) -> GoodModel:
    graph, good = trial.graph, problem.good
    if good is None or not set(graph.inputs) <= set(trial.experiment.feeds):
        return GoodModel()
    record.step("compare with the good model")
    same_names = set(graph.inputs) == set(good.inputs)
    rename = dict(zip(graph.inputs, graph.inputs if same_names else good.inputs, strict=True))
    feeds = {rename[name]: trial.experiment.feeds[name] for name in graph.inputs}
    profiles = tuple({rename[n]: span for n, span in p.items()} for p in problem.profiles)
    model = WholeModel(
        session.context(good, record), dataclasses.replace(problem, profiles=profiles)
    )
    theirs = model.trial(feeds, trial.experiment.profile)
    observation = theirs.observe()
    if observation.outcome.failed or observation.symptom:
        record.warn("The --good model is not right on this input either, so it was not used.")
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
        seen = theirs.observe(outputs=(*shared, *extra))
        return seen.outcome.status in (Status.RAN, Status.BUILT) and not seen.symptom

    if right_with([]):
        return studied
    curing = minimal_subset(apart.missing_outputs, right_with)
    heads = good.ancestors(curing, stop=apart.twins)
    taps = [apart.twins[n] for n in (*curing, *good.read_by(heads)) if n in apart.twins]
    return dataclasses.replace(
        studied,
        taps=tuple(name for name in taps if name in graph.producer and graph.can_mark(name)),
        remark=f"The --good model is right only because it also outputs {listing(curing)}.",
    )
