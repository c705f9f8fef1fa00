"""Finds a node whose size depends on the data, that no remedy removes and the engine refuses.

One small build shows that, where the search would first mend every other refusal in vain.
"""

from __future__ import annotations

from bisect_trt.experiment import Form, Status
from bisect_trt.fix.general.masks import only_scattered_back
from bisect_trt.fix.sizing import sized_by_data
from bisect_trt.graph.index import spread
from bisect_trt.graph.sized import picks_rows
from bisect_trt.trial import Trial


def beyond_any_remedy(whole: Trial) -> str | None:
    graph, facts = whole.graph, whole.expected.facts
    suspects = sized_by_data(graph, facts) & graph.ancestors(graph.outputs)

    def making_its_size(index: int) -> list[int]:
        few = (n for n in graph.reads[index] if n in facts and facts[n].values is not None)
        return [graph.producer[n] for n in few if n in graph.producer and not graph.is_derived(n)]

    for index in sorted(suspects - only_scattered_back(graph)):
        node = graph.nodes[index]
        if node.op_type == "If" and graph.is_derived(node.input[0]):
            continue  # The branch that picks rows may never be taken.
        nodes = {index} if picks_rows(node) else spread([index], making_its_size)
        cut = whole.but(form=Form.COPY, build_only=True).cut(nodes)
        if cut and cut.attempt().status in (Status.PARSE_ERROR, Status.BUILD_ERROR):
            return node.name
    return None
