"""Turns an experiment into the ONNX model that an engine is given. Weights are only referred to."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_trt.experiment import Experiment
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import is_standard, onnx_type

_MADE = "/made"


@dataclass(frozen=True)
class Extract:
    model: onnx.ModelProto
    outputs: dict[str, str]  # The model's name for each output, to the experiment's.


def original_name(tensor: str) -> str:
    return tensor.removesuffix(_MADE)


def extract(graph: Graph, experiment: Experiment) -> Extract:
    given = {**experiment.feeds, **experiment.constants}
    model = onnx.ModelProto(
        ir_version=graph.model.ir_version,
        opset_import=graph.model.opset_import,
        producer_name=graph.model.producer_name,
        producer_version=graph.model.producer_version,
    )
    part = model.graph
    part.name = graph.model.graph.name or "graph"

    renamed = {}
    for index in sorted(experiment.nodes):
        node = part.node.add()
        node.CopyFrom(graph.nodes[index])
        for position, name in enumerate(node.output):
            if name in given:
                node.output[position] = renamed[name] = name + _MADE
            elif name in graph.types and not is_standard(node):
                part.value_info.add(name=name, type=graph.types[name])

    for name in dict.fromkeys([*graph.read_by(experiment.nodes), *experiment.outputs]):
        if name in experiment.constants:
            part.initializer.append(numpy_helper.from_array(experiment.constants[name], name))
        elif name in graph.initializers:
            part.initializer.append(graph.initializers[name])
    part.input.extend(_input(graph, experiment, *feed) for feed in experiment.feeds.items())

    outputs = {renamed.get(name, name): name for name in experiment.outputs}
    for exposed, name in outputs.items():
        value = part.output.add(name=exposed)
        if graph.element_type(name):
            value.type.tensor_type.elem_type = graph.element_type(name)
        elif name in graph.types:
            value.type.CopyFrom(graph.types[name])
    return Extract(model, outputs)


def _input(
    graph: Graph, experiment: Experiment, name: str, value: np.ndarray
) -> onnx.ValueInfoProto:
    spans = [profile[name].shapes for profile in experiment.profiles if name in profile]
    if name in graph.inputs and graph.inputs[name].type.tensor_type.HasField("shape"):
        return graph.inputs[name]
    dims: list[int | str] = []
    for axis, size in enumerate(value.shape):
        sizes = [size, *(shape[axis] for span in spans for shape in span)]
        # Dimensions that move together share a name, as they would inside the whole model.
        dims.append(size if len(set(sizes)) == 1 else "d" + "_".join(map(str, sizes)))
    return helper.make_tensor_value_info(name, onnx_type(value.dtype), dims)
