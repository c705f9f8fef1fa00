"""Finds a faint fault: one that, with the rounding of all earlier nodes on top, barely shows.

One build runs the model in legs, and hands each leg right values where the graph is narrowest.
No leg inherits any error, so each is judged against the small envelope of its own nodes.
"""

from __future__ import annotations

import math

from bisect_trt.diagnose.locate import marks
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.trial.trial import Scene

_FAINT_EXCESS = 4.0
_MOST_LEGS = 64
_SHORTEST_LEG = 12


def is_faint(symptom: Symptom) -> bool:
    return all(wrong.comparison.excess < _FAINT_EXCESS for wrong in symptom.wrong.values())


def wrong_legs(scene: Scene, symptom: Symptom) -> list[tuple[frozenset[int], str]]:
    """The nodes of each wrong leg and the tensor that it ends in, the most wrong first."""
    graph, facts, tactics = scene.graph, scene.truth.facts, scene.lab.tactics
    order = graph.post_order(symptom.wrong, scene.given, by_value=True)
    order = [index for index in order if index not in graph.derived]
    allowed = {name for name in graph.written_by(order) if graph.can_mark(name) and name in facts}
    legs = min(len(order) // _SHORTEST_LEG, _MOST_LEGS, tactics.max_marks)
    while legs > 1:
        handovers = marks.narrowest(graph, order, legs, allowed)
        size = 4 * sum(math.prod(facts[name].shape) for name in handovers)
        if size <= tactics.max_marked_bytes and len(handovers) <= tactics.max_marks:
            break
        legs //= 2
    else:
        return []

    relay = scene.cut(order, scene.outputs, apart=handovers)
    wrong = relay.observe().symptom.wrong if relay else {}
    stops = {*handovers, *scene.given}
    found = [
        (frozenset(graph.ancestors([name], stops - {name}, by_value=True)), name)
        for name in sorted(wrong, key=lambda name: -wrong[name].comparison.excess)
    ]
    return [(nodes, end) for nodes, end in found if not nodes.issuperset(order)]
