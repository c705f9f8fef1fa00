"""Finds a faint fault: one that, with the rounding of all earlier nodes on top, barely shows.

One build runs the model in stretches, and hands each right values where the graph is narrowest.
None inherits any error, so each is judged against the small envelope of its own nodes.
"""

from __future__ import annotations

import math

from bisect_trt.diagnose.locate import marks
from bisect_trt.numerics.symptom import Symptom
from bisect_trt.thresholds import FAINT_EXCESS
from bisect_trt.trial import Trial

_MOST_STRETCHES = 64
_SHORTEST_STRETCH = 12


def is_faint(symptom: Symptom) -> bool:
    return all(wrong.comparison.excess < FAINT_EXCESS for wrong in symptom.wrong.values())


def wrong_stretches(trial: Trial, symptom: Symptom) -> list[tuple[frozenset[int], str]]:
    """The nodes of each wrong stretch and the tensor that it ends in, the most wrong first."""
    graph, facts, options = trial.graph, trial.expected.facts, trial.context.options
    order = graph.post_order(symptom.wrong, trial.given, by_value=True)
    order = [index for index in order if index not in graph.derived]
    allowed = {name for name in graph.written_by(order) if graph.can_mark(name) and name in facts}
    stretches = min(len(order) // _SHORTEST_STRETCH, _MOST_STRETCHES, options.max_marks)
    while stretches > 1:
        handovers = marks.narrowest(graph, order, stretches, allowed)
        size = 4 * sum(math.prod(facts[name].shape) for name in handovers)
        if size <= options.max_marked_bytes and len(handovers) <= options.max_marks:
            break
        stretches //= 2
    else:
        return []

    apart = trial.cut(order, trial.outputs, apart=handovers)
    wrong = apart.observe().symptom.wrong if apart else {}
    stops = {*handovers, *trial.given}
    found = [
        (frozenset(graph.ancestors([name], stops - {name}, by_value=True)), name)
        for name in sorted(wrong, key=lambda name: -wrong[name].comparison.excess)
    ]
    return [(nodes, end) for nodes, end in found if not nodes.issuperset(order)]
