"""Turns an experiment into the ONNX model that an engine is given. Weights are only referred to."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_trt.core.experiment import Experiment, Form
from bisect_trt.graph.annotations import annotated, drop_annotations
from bisect_trt.graph.index import Graph
from bisect_trt.graph.types import is_standard, onnx_type

_MADE = "/made"
DEFINITIONS = "bisect_trt.definitions"  # The domain of functions that only the reference is given.


@dataclass(frozen=True)
class Extract:
    model: onnx.ModelProto
    outputs: dict[str, str]  # The model's name for each output, to the experiment's.


def original_name(tensor: str) -> str:
    return tensor.removesuffix(_MADE)


def is_whole(graph: Graph, experiment: Experiment) -> bool:
    """Whether this is the model with its own inputs and outputs, and no others."""
    given = {*experiment.feeds, *experiment.constants}
    same_ends = given == graph.inputs.keys() and experiment.outputs == graph.outputs
    return same_ends and len(experiment.nodes) == len(graph.nodes)


def extract(graph: Graph, experiment: Experiment) -> Extract:
    model = onnx.ModelProto(
        ir_version=graph.model.ir_version,
        opset_import=graph.model.opset_import,
        producer_name=graph.model.producer_name,
        producer_version=graph.model.producer_version,
    )
    model.functions.extend(f for f in graph.model.functions if f.domain != DEFINITIONS)
    part = model.graph
    part.name = graph.model.graph.name or "graph"

    renamed = _copy_nodes(graph, experiment, part)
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
    if experiment.form is Form.COPY:
        inner = {value.name for value in annotated(part)} - outputs.keys()
        drop_annotations(part, inner, graph)
    else:
        _as_the_file_has_it(graph, part)
    return Extract(model, outputs)


def _copy_nodes(graph: Graph, experiment: Experiment, part: onnx.GraphProto) -> dict[str, str]:
    """A result that is also fed from outside takes a new name. Gives these names, by the old."""
    given = {*experiment.feeds, *experiment.constants}
    renamed = {}
    for index in sorted(experiment.nodes):
        node = part.node.add()
        node.CopyFrom(graph.nodes[index])
        for position, name in enumerate(node.output):
            if name in given:
                node.output[position] = renamed[name] = name + _MADE
            elif name in graph.types and not is_standard(node):
                part.value_info.add(name=name, type=graph.types[name])
    return renamed


def _as_the_file_has_it(graph: Graph, part: onnx.GraphProto) -> None:
    """Gives a part of the model its annotations, and lists the weights that the file lists."""
    whole, results = graph.model.graph, {value.name: value for value in part.output}
    made = {name for node in part.node for name in node.output}
    made.difference_update(value.name for value in part.value_info)
    for name, value in {v.name: v for v in (*whole.value_info, *whole.output)}.items():
        if name in results and value.type.tensor_type.elem_type:
            results[name].type.CopyFrom(value.type)
        elif name in made and name not in results:
            part.value_info.append(value)
    held = {tensor.name for tensor in part.initializer}.intersection(graph.initializers)
    part.input.extend(value for value in whole.input if value.name in held)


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
