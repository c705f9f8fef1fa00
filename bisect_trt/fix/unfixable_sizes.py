"""Finds a node whose size depends on the data, that no remedy removes and the engine refuses.

A small build or two shows that, where the search would first mend every other refusal in vain.
"""

from __future__ import annotations

from bisect_trt.core.experiment import Form, Status
from bisect_trt.diagnose.reduce.failures import Failure, without
from bisect_trt.fix.general.masks import only_scattered_back
from bisect_trt.fix.sizing import sized_by_data
from bisect_trt.graph.sized import picks_rows
from bisect_trt.trial import Trial


def unfixable_nodes(whole: Trial) -> tuple[str, ...]:
    graph, whole = whole.graph, whole.but(form=Form.COPY, build_only=True)
    sized = sized_by_data(graph, whole.expected.facts) & graph.ancestors(graph.outputs)
    pickers = {index for index in sized if picks_rows(graph.nodes[index])}
    for index in sorted(pickers - only_scattered_back(graph)):
        node = graph.nodes[index]
        if node.op_type == "If" and graph.is_derived(node.input[0]):
            continue  # The branch that picks rows may never be taken.
        if (cut := whole.cut([index])) and cut.attempt().failed:
            return (node.name,)

    # Whether the parser takes a computed size hangs on all that computes it, so no cut shows that.
    if sized == pickers or (rest := without(whole, pickers)) is None:
        return ()
    outcome = rest.attempt(parse_only=True)
    if outcome.status is Status.PARSE_ERROR and (plain := without(whole, sized)):
        if not Failure.of(graph, outcome).shown_by(graph, plain.attempt(parse_only=True)):
            return tuple(whole.names(sized - pickers))
    return ()
