"""A first look that changes no fusion: the tensors that the engine keeps between its layers.

Their names mislead and their layout may be the engine's own, so one is believed only when it
equals the right value of a tensor that its layer could have made. A mismatch is just a hint.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from bisect_trt.experiment import Form
from bisect_trt.numerics.compare import Comparison
from bisect_trt.numerics.distance import distance
from bisect_trt.numerics.rounding import is_float
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.trial.trial import Scene

_RESEMBLES = 0.2
_CANDIDATES_A_TENSOR = 3


@dataclass(frozen=True)
class Glimpse:
    right: dict[str, Comparison]
    doubtful: list[frozenset[int]]  # Layers with a result that matches nothing, in engine order.


def foresee_glimpse(scene: Scene) -> None:
    """Whatever the symptom will be, this is the first look at it."""
    engine = scene.lab.engine
    if engine.shows_unfused and not engine.cannot_run and not scene.lab.tactics.binary:
        scene.foresee(unfused=True, form=Form.COPY)


def can_glimpse(scene: Scene) -> bool:
    lab = scene.lab
    # The engine waits for each tensor to be read, which hides a race.
    wanted = lab.engine.shows_unfused and not lab.tactics.binary and lab.runs_to_pass == 1
    return wanted and scene.truth.elements <= lab.tactics.max_marked_bytes


def glimpse(scene: Scene, symptom: Symptom) -> Glimpse | None:
    graph = scene.graph
    if not can_glimpse(scene):
        return None
    sighting = scene.observe(unfused=True)
    if sighting.match(symptom) is not Match.SAME:
        return None

    shown, facts = sighting.outcome.unfused, scene.truth.facts
    options: list[tuple[frozenset[int], str, list[str]]] = []
    for layer in sighting.outcome.layers:
        nodes = frozenset(graph.index[n] for n in layer.nodes if n in graph.index) & scene.nodes
        made = [name for name in graph.written_by(nodes) if name in facts and graph.can_mark(name)]
        for output in layer.outputs:
            if made and output in shown and is_float(shown[output].dtype):
                fitting = [n for n in made if math.prod(facts[n].shape) == shown[output].size]
                options.append((nodes, output, fitting[-_CANDIDATES_A_TENSOR:]))

    expected = scene.truth.values(name for _, _, names in options for name in names)
    likely = {}
    for _, output, names in options:
        apart = {name: distance(expected[name], shown[output]) for name in names}
        best = min(names, key=lambda name: apart[name].bulk, default=None)
        if best is not None and apart[best].bulk < _RESEMBLES:
            likely[output] = best
    judged = scene.truth.judge(
        {name: shown[output].reshape(expected[name].shape) for output, name in likely.items()},
        thorough=False,
    )
    right = {name: found for name, found in judged.items() if found.right}
    doubtful = [nodes for nodes, output, _ in options if likely.get(output) not in right]
    return Glimpse(right, doubtful)
