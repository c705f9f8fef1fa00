"""Finds the sizes that depend on the data, and how small and how large they can make a tensor.

No sample is likely to show either end. So on the reference, each node that picks rows is made to
pick few, or all that it can, and what follows is computed from that.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Collection, Iterator, Mapping

import numpy as np
import onnx

from bisect_trt.diagnose.reproduce.undefined import SIZED_BY_VALUES
from bisect_trt.graph.index import Graph, bodies
from bisect_trt.graph.sized import SIZED_BY_DATA, picks_rows
from bisect_trt.graph.types import dimensions
from bisect_trt.inputs.generate import stretch
from bisect_trt.numerics.evaluation import Evaluation, Fact, Question, Tensors
from bisect_trt.trial import Trial

_HEADROOM = 2  # Times the largest size seen, where the model sets no limit.
# A limit can be so far beyond any real input that the engine would waste its memory on it.
_MOST_TIMES_SEEN, _ALWAYS_COVERED = 8, 1024
Facts = Mapping[str, Fact]
Resize = Callable[[int, int], int]  # From the size seen, and the largest that there can be.


def sized_by_data(graph: Graph, facts: Facts) -> set[int]:
    """Nodes whose result has a size that neither the inputs' shapes nor a shape input gives."""
    derived = set(graph.written_by(graph.derived))

    def is_told(name: str) -> bool:
        nodes = graph.ancestors([name], stop=derived)
        inputs = graph.inputs.keys() & {name, *graph.read_by(nodes)}
        picks = any(picks_rows(graph.nodes[index]) for index in nodes)
        return not picks and all(n in facts and facts[n].values is not None for n in inputs)

    return {
        index
        for index, node in enumerate(graph.nodes)
        if index not in graph.derived
        if picks_rows(node) or not all(map(is_told, _sizes_read(graph, node)))
    }


def may_resize(graph: Graph, nodes: Collection[int]) -> list[int]:
    """Those of these nodes whose results can change their size with the data."""
    return [
        index
        for index in sorted(nodes)
        if _sizes_itself(node := graph.nodes[index]) or _sizes_read(graph, node)
    ]


class Extremes:
    """Runs one trial's reference from the `resizing` nodes on, up to the `wanted` tensors."""

    def __init__(self, trial: Trial, resizing: Collection[int], wanted: Collection[str]) -> None:
        graph = trial.graph
        self._trial, self._wanted = trial, tuple(wanted)
        above = graph.ancestors(wanted)
        self._forced = {i: _forced_for(trial, i) for i in resizing if i in above}
        self._watched = [name for names in self._forced.values() for name in names]
        starts = (graph.producer[name] for name in self._watched)
        nodes = graph.descendants(starts) & above
        unmoved = (n for n in graph.read_by(nodes) if graph.producer.get(n, -1) not in nodes)
        self._start = trial.expected.values(n for n in unmoved if n in graph.producer)

    def largest(self) -> Facts:
        return self._resized(_grown)[0].facts

    def smallest(self, results: Collection[str]) -> Facts:
        """The facts at one row, or at a larger size if the reference needs that for `results`."""
        for share in (0, 1 / 8, 1 / 2):
            found, forced = self._resized(functools.partial(_shrunk, share))
            if not self._run(forced, results).gaps:
                return found.facts
        return {}

    def _resized(self, resize: Resize) -> tuple[Evaluation, Tensors]:
        """One node after another. A size is passed over if what follows cannot take it."""
        forced: dict[str, np.ndarray] = {}
        found = self._run(forced, self._wanted)
        for index in self._forced:
            for change in self._changes(index, found, resize):
                other = self._run({**forced, **change}, self._wanted)
                if not other.gaps:
                    found, forced = other, {**forced, **change}
                    break
        return found, forced

    def _changes(self, index: int, found: Evaluation, resize: Resize) -> Iterator[Tensors]:
        graph = self._trial.graph
        node = graph.nodes[index]
        values = {n: found.tensors[n] for n in self._forced[index] if n in found.tensors}
        if not _sizes_itself(node):
            for name, value in values.items():
                sizes = [resize(size, _HEADROOM * size) for size in value.reshape(-1).tolist()]
                yield {name: np.array(sizes, value.dtype).reshape(value.shape)}
            return
        limit, resized = self._limit(node, found), {}
        for name, value in values.items():
            if (axis := _free_axis(graph, node, name, value.ndim)) is not None:
                shape = list(value.shape)
                shape[axis] = resize(shape[axis], limit or _HEADROOM * shape[axis])
                resized[name] = stretch(value, tuple(shape))
        if len(resized) > 1:
            yield resized
        yield from ({name: value} for name, value in resized.items())

    def _limit(self, node: onnx.NodeProto, found: Evaluation) -> int:
        """The most rows that a node can pick. Zero if that is not known."""
        facts = {**self._trial.expected.facts, **found.facts}
        if node.op_type == "NonMaxSuppression":
            images, classes, boxes = facts[node.input[1]].shape
            asked = self._trial.expected.ask(filter(None, node.input[2:3]), Question()).tensors
            return images * classes * min((boxes, *(int(most.item()) for most in asked.values())))
        if node.op_type in SIZED_BY_DATA:
            return math.prod(facts[node.input[0]].shape) if node.input[0] in facts else 0
        if picks_rows(node):
            reads = self._trial.graph.reads[self._trial.graph.index[node.name]]
            return max((size for n in reads if n in facts for size in facts[n].shape), default=0)
        return 0

    def _run(self, forced: Tensors, names: Collection[str]) -> Evaluation:
        asked = dict.fromkeys((*names, *self._watched))
        # ONNX's evaluator would take sizes that no engine does.
        question = Question(substitutes=self._trial.expected.survey.substituted)
        return self._trial.expected.ask(asked, question, {**self._start, **forced})


def _grown(seen: int, limit: int) -> int:
    return max(seen, min(limit, max(_MOST_TIMES_SEEN * seen, _ALWAYS_COVERED)))


def _shrunk(share: float, seen: int, limit: int) -> int:
    return max(int(share * seen), 1)


def _sizes_itself(node: onnx.NodeProto) -> bool:
    """No operand holds the size of its result. What comes out of a list can have any length."""
    from_list = node.op_type in ("ConcatFromSequence", "SequenceAt")
    return from_list or picks_rows(node) or any(bodies(node))


def _sizes_read(graph: Graph, node: onnx.NodeProto) -> list[str]:
    """The operands that give a node's result its size, where they are computed from values."""
    if node.op_type not in SIZED_BY_VALUES or node.op_type in SIZED_BY_DATA or any(bodies(node)):
        return []
    first = SIZED_BY_VALUES[node.op_type]
    names = node.input[first : first + 1 if node.op_type in ("OneHot", "Pad") else None]
    return [name for name in names if name and not graph.is_derived(name)]


def _forced_for(trial: Trial, index: int) -> list[str]:
    """A node's results. If it is given its size, the first integers on the way there instead."""
    graph, facts = trial.graph, trial.expected.facts
    if not (pending := _sizes_read(graph, graph.nodes[index])):
        return [name for name in graph.writes[index] if name in facts]
    found, seen = [], set(pending)
    while pending:
        if (name := pending.pop()) not in graph.producer:
            continue
        reads = (n for n in graph.reads[graph.producer[name]] if not graph.is_derived(n))
        earlier = [n for n in reads if n in facts and facts[n].values is not None]
        if not earlier and facts[name].values is not None:
            found.append(name)
        pending += set(earlier) - seen
        seen.update(earlier)
    return found


def _free_axis(graph: Graph, node: onnx.NodeProto, name: str, rank: int) -> int | None:
    """The last axis of a result whose size is neither fixed nor one of the model's inputs'."""
    if node.op_type in ("NonZero", "NonMaxSuppression"):
        return int(node.op_type == "NonZero")
    if node.op_type == "ConcatFromSequence":
        return next(attribute.i for attribute in node.attribute if attribute.name == "axis")
    if node.op_type in SIZED_BY_DATA:
        return next((a.i for a in node.attribute if a.name == "axis" and rank > 1), 0)
    dims = dimensions(graph.types[name]) if name in graph.types else None
    if dims is None and node.op_type == "Loop":
        body = next(bodies(node))
        position = list(node.output).index(name)
        is_collected = position >= len(node.input) - 2
        dims = ("?",) if is_collected else dimensions(body.output[position + 1].type)
    told = {size for value in graph.inputs.values() for size in dimensions(value.type) or ()}
    free = [
        axis
        for axis, size in enumerate(("?",) if dims is None else dims)
        if axis < rank and isinstance(size, str) and (size == "?" or size not in told)
    ]
    return free[-1] if free else None
