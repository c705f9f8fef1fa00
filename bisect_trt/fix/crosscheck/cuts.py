"""Finds the places where a changed graph differs from the original, and what each side reads."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass

import ml_dtypes
import onnx

from bisect_trt.fix.general.rows.mask_origin import copies_behind
from bisect_trt.graph.index import Graph, all_nodes, clusters, spread
from bisect_trt.graph.types import LOW_FLOATS, dimensions, numpy_type
from bisect_trt.numerics.evaluation import Fact

# As many as TF32 keeps. In FP32, a place on an axis of 4,000 pixels has only 11 after the point.
_FLOAT32_BITS = 10
_LARGEST_SETTING = 64  # Elements. A larger weight is data, and one stands for all of its shape.


@dataclass(frozen=True, eq=False)
class ChangedRegion:
    """Nodes of each graph that read the same tensors, and should write the same."""

    original: Graph
    changed: Graph
    old_nodes: frozenset[int]
    new_nodes: frozenset[int]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]

    @property
    def name(self) -> str:
        return self.original.nodes[self.original.producer[self.outputs[-1]]].name

    @property
    def varying(self) -> list[str]:
        """The inputs that may hold any values. With made-up ones, a Loop might never end."""
        nodes = list(all_nodes(self.original.nodes[index] for index in self.old_nodes))
        if any(node.op_type == "Loop" for node in nodes):
            return []
        # Without a ratio, a huge box is given as many samples as it has pixels.
        boxes = {
            node.input[1]
            for node in nodes
            if node.op_type == "RoiAlign"
            if not any(each.name == "sampling_ratio" and each.i for each in node.attribute)
        }
        return [n for n in self.inputs if not self.original.is_derived(n) and n not in boxes]

    @property
    def masks(self) -> list[str]:
        """The inputs that decide which rows a NonZero picks."""
        origins = {chain[-1] for chain in _masks_of(self.original, self.old_nodes)}
        return [name for name in self.inputs if name in origins]

    @property
    def bits(self) -> int:
        """The mantissa bits to which both sides should agree. New constants are rounded too."""
        elements = map(self.original.element_type, (*self.inputs, *self.outputs))
        narrow = LOW_FLOATS.intersection(elements)
        return min(
            (ml_dtypes.finfo(numpy_type(e)).nmant - 2 for e in narrow), default=_FLOAT32_BITS
        )

    @property
    def quantises(self) -> bool:
        op_types = (self.original.nodes[index].op_type for index in self.old_nodes)
        return any("QLinear" in each or "QuantizeLinear" in each for each in op_types)

    def form(self, facts: Mapping[str, Fact]) -> Hashable:
        """Equal for cuts that differ only in names and in the values of large weights."""
        numbers: dict[str, int] = {}
        parts: list[Hashable] = []
        for graph, nodes in ((self.original, self.old_nodes), (self.changed, self.new_nodes)):
            for index in sorted(nodes):
                node = graph.nodes[index]
                names = (*node.input, *node.output)
                wiring = tuple(numbers.setdefault(n, len(numbers)) if n else None for n in names)
                attributes = tuple(each.SerializeToString() for each in node.attribute)
                weights = tuple(_weight(graph, name) for name in node.input)
                parts.append((node.op_type, node.domain, wiring, attributes, weights))
            parts.append(tuple(entry.version for entry in graph.model.opset_import))
        parts += [_input(self.original, name, facts.get(name)) for name in self.inputs]
        return tuple(parts)


def cuts_between(original: Graph, changed: Graph) -> Iterator[ChangedRegion]:
    replaced = {
        index
        for index, node in enumerate(original.nodes)
        if node.name not in changed.index or changed.nodes[changed.index[node.name]] != node
    }
    # A sequence cannot be fed or compared, so the nodes on both sides of one stay together.
    replaced = spread(replaced, original.joined_by_lists)
    shared = {
        name
        for name, index in original.producer.items()
        if name in changed.producer and index not in original.literals
    }
    for group in clusters(replaced - original.literals, original.neighbours):
        outputs = [name for name in original.written_by(group) if name in changed.producer]
        if not outputs:  # Nothing read these nodes, and they were dropped.
            continue
        # A mask's copies are made inside the cut, so that they still fit a mask of our making.
        copies = (name for chain in _masks_of(original, group) for name in chain[:-1])
        given = shared.difference(outputs, copies)
        old, new = (frozenset(graph.ancestors(outputs, given)) for graph in (original, changed))
        read = dict.fromkeys([*original.read_by(old), *changed.read_by(new)])
        inputs = [name for name in read if name in given or name in original.inputs]
        yield ChangedRegion(original, changed, old, new, tuple(inputs), tuple(outputs))


def _masks_of(graph: Graph, nodes: Iterable[int]) -> list[list[str]]:
    """For each NonZero, its mask and the tensors of which that is a copy."""
    pickers = (graph.nodes[index] for index in nodes if graph.nodes[index].op_type == "NonZero")
    return [copies_behind(graph, node.input[0]) for node in pickers]


def _weight(graph: Graph, name: str) -> Hashable:
    if (tensor := graph.initializers.get(name)) is None:
        return None
    if math.prod(tensor.dims) > _LARGEST_SETTING:
        return tensor.data_type, tuple(tensor.dims)
    unnamed = onnx.TensorProto()
    unnamed.CopyFrom(tensor)
    unnamed.ClearField("name")
    return unnamed.SerializeToString()


def _input(graph: Graph, name: str, fact: Fact | None) -> Hashable:
    if fact is None or name not in graph.types:
        return name
    # Inference makes up a name for each size that it loses track of.
    own = {size for value in graph.inputs.values() for size in dimensions(value.type) or ()}
    dims = dimensions(graph.types[name]) or ()
    sizes = tuple(size if isinstance(size, int) or size in own else "?" for size in dims)
    return fact.dtype, fact.shape, fact.values, sizes, graph.is_derived(name)
