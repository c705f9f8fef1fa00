"""Follows the rows that a node picks through the graph, to show that no row affects another.

Samples cannot show that: a row too many changes a maximum only if it is the largest. So each node
must be an operator that is known to treat rows one by one, and the number of rows may only be read
to shape them. Sizes that do not depend on the picks are left to the runs on the reference.
"""

from __future__ import annotations

from collections.abc import Callable, Collection

import onnx

from bisect_trt.fix.general.rows import size_lists
from bisect_trt.fix.general.rows.operators import RULES
from bisect_trt.fix.general.rows.step import Followed, Sizes, Step, row_axis
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph
from bisect_trt.graph.site import NotApplicableError, require
from bisect_trt.graph.types import dimensions, infer_types, is_standard


class RowFollower:
    def __init__(self, graph: Graph, editor: Editor) -> None:
        self.graph, self._editor = graph, editor
        self._types = infer_types(graph.model, graph.nodes, {})
        self.known = Followed()

    def follow(
        self, pickers: Collection[int], picked: Callable[[Step], Sizes], ends: Collection[int] = ()
    ) -> Followed:
        """`picked` gives the shape of a picker's result. Nothing is followed beyond `ends`."""
        graph = self.graph
        self.known = known = Followed()
        for index, node in enumerate(graph.nodes):
            if index in ends:
                continue
            reads, writes = graph.reads[index], graph.writes[index]
            lost = next((known.lost[name] for name in reads if name in known.lost), None)
            if lost is None:
                try:
                    self._take(index, picked if index in pickers else None)
                except NotApplicableError:
                    lost = node
            if lost is not None:
                known.lost.update(dict.fromkeys(writes, lost))
        return known

    def step(self, node: onnx.NodeProto) -> Step:
        return Step(node, self._editor, self.known, self._types)

    def _take(self, index: int, picked: Callable[[Step], Sizes] | None) -> None:
        node, known = self.graph.nodes[index], self.known
        step = self.step(node)
        if is_standard(node) and (values := size_lists.worked_out(step)) is not None:
            known.lists[node.output[0]] = values
            return
        reads = self.graph.reads[index]
        if node.op_type == "CastLike":  # It reads only the type of its second input.
            reads = reads[:1]
            step.heeded.add(1)
        if picked is None and not any(map(known.depends_on_picks, reads)):
            return
        if (rule := picked or RULES.get(node.op_type)) is None or index in self.graph.random:
            raise NotApplicableError
        require(is_standard(node) or node.domain == "com.microsoft")
        shape = rule(step)
        row_axis(shape)
        unheeded = (name for at, name in enumerate(node.input) if at not in step.heeded)
        require(not any(map(known.depends_on_picks, unheeded)))
        known.rows.update((name, self._filled_in(name, shape)) for name in self.graph.writes[index])

    def _filled_in(self, name: str, shape: Sizes) -> Sizes:
        """With the sizes that ONNX's inference knows."""
        inferred = dimensions(self._types.get(name, onnx.TypeProto())) or ()
        if len(inferred) != len(shape):
            return shape
        pairs = zip(shape, inferred, strict=True)
        return tuple(new if old is None and isinstance(new, int) else old for old, new in pairs)
