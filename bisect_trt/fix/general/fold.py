"""Folds constant subgraphs with ONNX GraphSurgeon.

Its round trip drops the metadata of nodes and of the model, so it is given a cut, and only the
constants come back.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable

import numpy as np
import onnx
import onnx_graphsurgeon as surgeon
from onnx import helper, numpy_helper
from onnx_graphsurgeon.logger import G_LOGGER

from bisect_trt.fix.general._values import constant
from bisect_trt.graph import weights
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.types import dimensions, infer_types

# An Expand of a scalar can outgrow the whole model. A dequantised weight grows eightfold at most.
_ALWAYS_FOLDED_BYTES = 1 << 26
_MOST_GROWTH = 8
_LOCAL = "local"


def at_nodes(graph: Graph, editor: Editor, names: Collection[str]) -> list[str]:
    """Folds each node if it is constant, and otherwise those of its inputs that are."""
    nodes = {graph.index[name] for name in names if name in graph.index}
    # A weight stays quantised, unless its own quantiser is what the engine refuses.
    folder = Folder(graph, kept=graph.quantizers - nodes)
    sources = {graph.producer.get(name, -1) for name in graph.read_by(nodes - folder.constant)}
    return folder.fold(editor, nodes | sources)


class Folder:
    """Knows the nodes whose results follow from weights and from sizes that never change."""

    def __init__(self, graph: Graph, kept: Collection[int] = ()) -> None:
        self._graph = graph
        self._sizes: dict[str, np.ndarray] = {}
        self.constant: set[int] = set()
        types = infer_types(graph.model, graph.nodes, {})
        for index in sorted(graph.derived.difference(kept)):
            node = graph.nodes[index]
            if any(n in types and not types[n].HasField("tensor_type") for n in node.output):
                continue  # No constant holds a sequence.
            if (size := _fixed_size(node, types)) is not None:
                self._sizes[node.output[0]] = size
            if size is not None or all(
                name in graph.initializers or graph.producer.get(name) in self.constant
                for name in graph.reads[index]
            ):
                self.constant.add(index)

    def fold(self, editor: Editor, nodes: Iterable[int]) -> list[str]:
        graph = self._graph
        chosen = self.constant.intersection(nodes) - graph.literals
        values = self.values(graph.written_by(chosen))

        def constants(site: Site) -> list[str]:
            require(all(name in values for name in site.node.output if name))
            return [name and constant(site, values[name]) for name in site.node.output]

        return editor.replace({graph.nodes[index].name for index in chosen}, constants)

    def values(self, wanted: Iterable[str]) -> dict[str, np.ndarray]:
        """The values of those wanted tensors that constant nodes make."""
        tensors = [n for n in dict.fromkeys(wanted) if self._graph.producer.get(n) in self.constant]
        if not tensors:
            return {}
        model = self._cut(tensors)
        held = sum(map(weights.byte_size, weights.all_tensors(model.graph)))
        with G_LOGGER.suppress():
            cut = surgeon.import_onnx(model).fold_constants(
                fold_shapes=False,
                recurse_subgraphs=False,
                recurse_functions=False,
                flatten_subgraphs=False,
                size_threshold=max(_ALWAYS_FOLDED_BYTES, _MOST_GROWTH * held),
            )
        types = {name: self._graph.element_type(name) for name in tensors}
        return {
            tensor.name: tensor.values
            for tensor in cut.outputs
            if isinstance(tensor, surgeon.Constant)
            # ONNX Runtime hands some narrow types back as their bits.
            and types[tensor.name] in (0, helper.np_dtype_to_tensor_dtype(tensor.values.dtype))
        }

    def _cut(self, tensors: list[str]) -> onnx.ModelProto:
        graph = self._graph
        nodes = sorted(graph.ancestors(tensors, stop=self._sizes))
        model = onnx.ModelProto(
            ir_version=max(graph.model.ir_version, 8), opset_import=graph.model.opset_import
        )
        model.opset_import.add(domain=_LOCAL, version=1)
        part = model.graph
        for index in nodes:
            node = graph.nodes[index]
            part.node.append(_as_call(node, model) if index in graph.quantizers else node)
        for name in dict.fromkeys([*graph.read_by(nodes), *tensors]):
            if name in self._sizes:
                part.initializer.append(numpy_helper.from_array(self._sizes[name], name))
            elif name in graph.initializers:
                part.initializer.append(graph.initializers[name])
        part.output.extend(onnx.ValueInfoProto(name=name) for name in tensors)
        for tensor in filter(weights.is_external, weights.all_tensors(part)):
            weights.embed(tensor, graph.weights_folder)
        return model


def _as_call(node: onnx.NodeProto, model: onnx.ModelProto) -> onnx.NodeProto:
    """GraphSurgeon never folds a quantiser, but it folds a call of a function that holds one."""
    name, inputs = f"f{len(model.functions)}", list(dict.fromkeys(filter(None, node.input)))
    model.functions.append(
        helper.make_function(_LOCAL, name, inputs, node.output, [node], model.opset_import)
    )
    return helper.make_node(name, inputs, node.output, domain=_LOCAL)


def _fixed_size(node: onnx.NodeProto, types: dict[str, onnx.TypeProto]) -> np.ndarray | None:
    if node.op_type not in ("Shape", "Size") or node.input[0] not in types:
        return None
    bounds = {attribute.name: attribute.i for attribute in node.attribute}
    dims = dimensions(types[node.input[0]])
    wanted = None if dims is None else dims[bounds.get("start") : bounds.get("end")]
    sizes = tuple(size for size in wanted or () if isinstance(size, int))
    if sizes != wanted:
        return None
    return np.array(sizes if node.op_type == "Shape" else math.prod(sizes), np.int64)
