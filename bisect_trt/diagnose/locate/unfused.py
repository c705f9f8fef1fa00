"""A first look that changes no fusion: the tensors that the engine keeps between its layers.

Their names mislead and their layout may be the engine's own, so one is believed only when it
equals the right value of a tensor that its layer could have made. A mismatch is just a hint.
"""

from __future__ import annotations

import math
from dataclasses import dataclass

from bisect_trt.numerics.compare import Comparison
from bisect_trt.numerics.distance import distance
from bisect_trt.numerics.rounding import is_float
from bisect_trt.numerics.symptom import Match, Symptom
from bisect_trt.trial import Trial

_RESEMBLES = 0.2
_CANDIDATES_A_TENSOR = 3


@dataclass(frozen=True)
class Unfused:
    right: dict[str, Comparison]
    doubtful: list[frozenset[int]]  # Layers with a result that matches nothing, in engine order.


def can_look_unfused(trial: Trial) -> bool:
    context = trial.context
    # The engine waits for each tensor to be read, which hides a race.
    wanted = context.engine.shows_unfused and not context.options.binary and trial.repeats.runs == 1
    return wanted and trial.expected.elements <= context.options.memory.room


def look_unfused(trial: Trial, symptom: Symptom) -> Unfused | None:
    graph = trial.graph
    if not can_look_unfused(trial):
        return None
    observation = trial.observe(unfused=True)
    if observation.match(symptom) is not Match.SAME:
        return None

    shown, facts = observation.outcome.unfused, trial.expected.facts
    options: list[tuple[frozenset[int], str, list[str]]] = []
    for layer in observation.outcome.layers:
        nodes = frozenset(graph.index[n] for n in layer.nodes if n in graph.index) & trial.nodes
        made = [name for name in graph.written_by(nodes) if name in facts and graph.can_mark(name)]
        for output in layer.outputs:
            if made and output in shown and is_float(shown[output].dtype):
                fitting = [n for n in made if math.prod(facts[n].shape) == shown[output].size]
                options.append((nodes, output, fitting[-_CANDIDATES_A_TENSOR:]))

    expected = trial.expected.values(name for _, _, names in options for name in names)
    likely = {}
    for _, output, names in options:
        apart = {name: distance(expected[name], shown[output]) for name in names}
        best = min(names, key=lambda name: apart[name].bulk, default=None)
        if best is not None and apart[best].bulk < _RESEMBLES:
            likely[output] = best
    judged = trial.expected.judge(
        {name: shown[output].reshape(expected[name].shape) for output, name in likely.items()},
        thorough=False,
    )
    right = {name: found for name, found in judged.items() if found.right}
    doubtful = [nodes for nodes, output, _ in options if likely.get(output) not in right]
    return Unfused(right, doubtful)
