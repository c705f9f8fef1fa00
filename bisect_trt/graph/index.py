"""A model's nodes in dependency order, with the questions that every search asks of them."""

from __future__ import annotations

import heapq
from collections import defaultdict
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

import onnx

from bisect_trt.core.findings import FileChange
from bisect_trt.errors import InputError
from bisect_trt.graph.quantise_ops import DEQUANTISING, QUANTISING
from bisect_trt.graph.types import infer_types

_RANDOM_OPS = frozenset(
    """Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike""".split()
)
_SHAPE_READERS = frozenset({"Shape", "Size"})
EXPORT_AGAIN = "Export the model again."


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.type == onnx.AttributeProto.GRAPH:
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from all_nodes(body.node)


def reads_of(node: onnx.NodeProto) -> tuple[str, ...]:
    """A node's inputs, and the outer tensors that its bodies capture."""
    names = [name for name in node.input if name]
    for body in bodies(node):
        names += captures_of(body)
    return tuple(dict.fromkeys(names))


def captures_of(body: onnx.GraphProto) -> list[str]:
    local = {value.name for value in body.input} | {tensor.name for tensor in body.initializer}
    local.update(name for inner in body.node for name in inner.output)
    used = [name for inner in body.node for name in reads_of(inner)]
    return [name for name in (*used, *(v.name for v in body.output)) if name not in local]


@dataclass(frozen=True)
class SavedFile:
    """The file that a graph was read from. It is read again when needed, to spare memory."""

    path: Path
    data_folder: Path  # Holds its external data, once links are followed.
    changes: tuple[FileChange, ...]  # Those that the working copy needed, annotations aside.
    moved_to: str = ""  # The file to which the working copy moved its inline weights.


class Graph:
    """Nodes are known by their index in `nodes`. Every node has a unique name."""

    def __init__(
        self, model: onnx.ModelProto, weights_folder: Path, saved: SavedFile | None = None
    ) -> None:
        self.saved = saved
        self.model = model
        self.weights_folder = weights_folder
        self.initializers = {tensor.name: tensor for tensor in model.graph.initializer}
        self.inputs = {v.name: v for v in model.graph.input if v.name not in self.initializers}
        self.declared_outputs = {value.name: value for value in model.graph.output}
        self.outputs = tuple(self.declared_outputs)

        in_file = list(model.graph.node)
        name_uniquely(in_file)
        self.file_index = self._dependency_order(in_file)
        self.nodes = [in_file[position] for position in self.file_index]
        self.index = {node.name: index for index, node in enumerate(self.nodes)}
        self.reads = [reads_of(node) for node in self.nodes]
        self.writes = [tuple(name for name in node.output if name) for node in self.nodes]
        self.producer = {name: i for i, names in enumerate(self.writes) for name in names}
        self.consumers: dict[str, list[int]] = defaultdict(list)
        for index, names in enumerate(self.reads):
            for name in names:
                self.consumers[name].append(index)

        self.types = infer_types(model, self.nodes)
        self.literals = {i for i, node in enumerate(self.nodes) if node.op_type == "Constant"}
        self.random = {i for i, node in enumerate(self.nodes) if self._is_random(node)}
        self.dequantizers = {i for i, node in enumerate(self.nodes) if node.op_type in DEQUANTISING}
        self.quantizers = {i for i, node in enumerate(self.nodes) if node.op_type in QUANTISING}
        self.quantizers |= self.dequantizers
        # Nodes whose results follow from weights and shapes alone, whatever the inputs hold.
        self.derived: set[int] = set()
        for index, node in enumerate(self.nodes):
            if node.op_type in _SHAPE_READERS or (
                index not in self.random and all(map(self.is_derived, self.reads[index]))
            ):
                self.derived.add(index)

    def is_derived(self, tensor: str) -> bool:
        return tensor in self.initializers or self.producer.get(tensor) in self.derived

    def element_type(self, tensor: str) -> int:
        """Zero if it is unknown, or not a tensor."""
        return self.types[tensor].tensor_type.elem_type if tensor in self.types else 0

    def stored_tensor(self, name: str) -> onnx.TensorProto | None:
        """An initializer, or the tensor of a Constant that has the form `value`."""
        if (source := self.producer.get(name)) in self.literals:
            attribute = self.nodes[source].attribute[0]
            return attribute.t if attribute.t.data_type else None
        return self.initializers.get(name)

    def can_cut(self, tensor: str) -> bool:
        """A quantise pair stays with the operator that it feeds; a sequence cannot be fed."""
        is_tensor = tensor not in self.types or self.types[tensor].HasField("tensor_type")
        return is_tensor and self.producer.get(tensor) not in self.quantizers

    def can_mark(self, tensor: str) -> bool:
        return self.can_cut(tensor) and not self.is_derived(tensor)

    def whole_pairs(self, nodes: Iterable[int]) -> frozenset[int]:
        """These nodes, with the other half of each quantise pair that they hold half of."""
        chosen = frozenset(nodes)
        halves: set[int] = set()
        for index in chosen & self.quantizers:
            if index in self.dequantizers:
                source = self.producer.get(self.reads[index][0], -1)
                if source in self.quantizers:
                    halves.add(source)
            else:
                below = self.dequantizers.intersection(self.readers(index))
                if chosen.isdisjoint(below):
                    halves |= below
        return chosen | halves

    def ends_in_pair(self, nodes: Collection[int]) -> bool:
        """Whether these nodes hold a quantise pair without any of its readers."""
        held = self.dequantizers.intersection(nodes)
        return any(all(r not in nodes for r in self.readers(index)) for index in held)

    def ancestors(
        self, tensors: Iterable[str], stop: Container[str] = (), *, by_value: bool = False
    ) -> set[int]:
        """Producers of `tensors`, back to `stop`. `by_value` also ends at a reader of shapes."""
        return set(self.post_order(tensors, stop, by_value=by_value))

    def post_order(
        self, tensors: Iterable[str], stop: Container[str] = (), *, by_value: bool = False
    ) -> list[int]:
        """The same nodes, depth first, which keeps each branch together."""

        def parents(names: Iterable[str]) -> Iterator[int]:
            found = {self.producer[n] for n in names if n in self.producer and n not in stop}
            return iter(sorted(found))

        order: list[int] = []
        seen: set[int] = set()
        stack = [(-1, parents(tensors))]
        while stack:
            parent = next((p for p in stack[-1][1] if p not in seen), None)
            if parent is None:
                order.append(stack.pop()[0])
                continue
            seen.add(parent)
            ends = by_value and self.nodes[parent].op_type in _SHAPE_READERS
            stack.append((parent, parents(() if ends else self.reads[parent])))
        return order[:-1]

    def readers(self, index: int) -> list[int]:
        return [reader for name in self.writes[index] for reader in self.consumers.get(name, ())]

    def value_readers(self, tensor: str) -> list[int]:
        """The nodes that read its values, and not only its shape."""
        return [index for index in self.consumers.get(tensor, ()) if index not in self.derived]

    def neighbours(self, index: int) -> list[int]:
        sources = [self.producer[name] for name in self.reads[index] if name in self.producer]
        return sources + self.readers(index)

    def joined_by_lists(self, index: int) -> Iterator[int]:
        """The nodes that make or read a sequence that this one makes or reads."""
        for name in (*self.reads[index], *self.writes[index]):
            if name in self.producer and name in self.types:
                if not self.types[name].HasField("tensor_type"):
                    yield self.producer[name]
                    yield from self.consumers.get(name, ())

    def descendants(self, nodes: Iterable[int]) -> set[int]:
        return spread(nodes, self.readers)

    def written_by(self, nodes: Iterable[int]) -> list[str]:
        return [name for index in sorted(nodes) for name in self.writes[index]]

    def read_by(self, nodes: Iterable[int]) -> list[str]:
        return list(dict.fromkeys(name for index in sorted(nodes) for name in self.reads[index]))

    def _is_random(self, node: onnx.NodeProto) -> bool:
        if node.op_type == "Dropout" and len(node.input) > 2 and node.input[2]:
            return not any(map(self._is_zero, node.input[1:]))  # The ratio, and whether it trains.
        return any(inner.op_type in _RANDOM_OPS for inner in all_nodes([node]))

    def _is_zero(self, scalar: str) -> bool:
        value = self.stored_tensor(scalar)
        if value is None or value.external_data:  # External data is not read.
            return False
        return not onnx.numpy_helper.to_array(value).any()

    def _dependency_order(self, nodes: list[onnx.NodeProto]) -> list[int]:
        """Keeps the file's order wherever that is valid."""
        given = {*self.inputs, *self.initializers}
        writer = _writers(nodes, given)
        readers: dict[int, list[int]] = defaultdict(list)
        waiting = []
        for position, node in enumerate(nodes):
            needed = [name for name in reads_of(node) if name not in given]
            for name in needed:
                if name not in writer:
                    raise InputError(
                        f"The node '{node.name}' reads '{name}', which nothing in the model makes.",
                        EXPORT_AGAIN,
                    )
                readers[writer[name]].append(position)
            waiting.append(len(needed))
        for name in self.outputs:
            if name not in writer and name not in given:
                raise InputError(f"Nothing in the model makes its output '{name}'.", EXPORT_AGAIN)

        ready = [position for position, count in enumerate(waiting) if not count]
        order = []
        while ready:
            order.append(heapq.heappop(ready))
            for reader in readers[order[-1]]:
                waiting[reader] -= 1
                if not waiting[reader]:
                    heapq.heappush(ready, reader)
        if len(order) < len(nodes):
            stuck = next(node.name for node, count in zip(nodes, waiting, strict=True) if count)
            raise InputError(f"The model has a cycle, at or before '{stuck}'.", EXPORT_AGAIN)
        return order


def _writers(nodes: list[onnx.NodeProto], given: Collection[str]) -> dict[str, int]:
    """By tensor: the position of the node that makes it."""
    writer: dict[str, int] = {}
    for position, node in enumerate(nodes):
        for name in filter(None, node.output):
            if name in writer or name in given:
                raise InputError(f"The model defines the tensor '{name}' twice.", EXPORT_AGAIN)
            writer[name] = position
    return writer


def spread(
    start: Iterable[int], step: Callable[[int], Iterable[int]], radius: int | None = None
) -> set[int]:
    """Every node within `radius` steps of `start`."""
    reached = set(start)
    edge = set(reached)
    while edge and radius != 0:
        edge = {other for index in edge for other in step(index)} - reached
        reached |= edge
        radius = None if radius is None else radius - 1
    return reached


def clusters(nodes: Iterable[int], step: Callable[[int], Iterable[int]]) -> Iterator[set[int]]:
    """The groups that `step` links these nodes into, the earliest first."""
    members = set(nodes)
    left = set(members)
    while left:
        group = spread([min(left)], lambda index: members.intersection(step(index)))
        left -= group
        yield group


def name_uniquely(nodes: list[onnx.NodeProto], *, keep_repeats: bool = False) -> None:
    """Engines report by node name, so an unnamed or repeated one gets its place in the file."""
    taken: set[str] = set()
    for position, node in enumerate(nodes):
        while not node.name or (node.name in taken and not keep_repeats):
            node.name = f"{node.name or node.op_type}#{position}"
        taken.add(node.name)
