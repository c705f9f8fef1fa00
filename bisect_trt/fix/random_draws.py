"""Lets a model with random operators be verified, and puts them back into the written one.

While a fix is sought, each such node is a Gather from a table of recorded draws, which is one more
input. Both engines then get the same draws, for any shape that the node may be asked for.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from bisect_trt.core.experiment import Experiment
from bisect_trt.diagnose.explain import notes
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.general.unused import prune
from bisect_trt.graph.edit import Editor
from bisect_trt.graph.index import Graph
from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import INT64, Tensor, constant, count_to
from bisect_trt.graph.types import numpy_type, opset_of
from bisect_trt.session.start import Session

_DRAWS = 65521  # A prime, so that no two rows or channels get the same draws.
_RECORDED = ("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike")
_FIRST_OPSET = 11  # It brought Range.


def unrecordable(graph: Graph) -> list[str]:
    return [
        node.name
        for node in (graph.nodes[index] for index in sorted(graph.random))
        if node.op_type not in _RECORDED
        or opset_of(graph.model) < _FIRST_OPSET
        or not graph.element_type(node.output[0])
    ]


def with_recorded_draws(model: WholeModel, session: Session) -> WholeModel:
    problem, graph = model.problem, model.problem.graph
    if not graph.random or unrecordable(graph):
        return model
    nodes = {graph.nodes[index].name: graph.nodes[index] for index in sorted(graph.random)}
    model.listener.warn(notes.random_nodes(list(nodes)))
    rng = np.random.default_rng(0)
    tables = {_table_of(node): _drawn(node, graph, rng) for node in nodes.values()}
    samples = [dataclasses.replace(s, feeds={**s.feeds, **tables}) for s in problem.samples]
    problem = dataclasses.replace(
        problem, graph=recorded(graph), samples=samples, random_nodes=nodes, good=None
    )
    return WholeModel(session.context(problem.graph, model.listener), problem)


def recorded(graph: Graph) -> Graph:
    if not graph.random:
        return graph
    editor = Editor(graph, lambda name: (graph.element_type(name), None))

    def from_table(site: Site) -> str:
        if site.inputs:
            like = Tensor(site, INT64, site.inputs[0])
            shape, count = like.op("Shape"), like.op("Size")
        else:
            shape = constant(site, site.attribute("shape"))
            count = constant(site, np.prod(shape.known))
        table, element = _table_of(site.node), site.element_type(site.node.output[0])
        editor.model.graph.input.append(helper.make_tensor_value_info(table, element, [_DRAWS]))
        places = (count_to(site, count) % _DRAWS).op("Reshape", shape)
        return site.op("Gather", table, places.name)

    editor.replace({graph.nodes[index].name for index in graph.random}, from_table)
    return editor.graph()


def restored(graph: Graph, random_nodes: Mapping[str, onnx.NodeProto]) -> Graph:
    tables = {_table_of(node) for node in random_nodes.values()} & graph.inputs.keys()
    if not tables:
        return graph
    model = onnx.ModelProto()
    model.CopyFrom(graph.model)
    part = model.graph
    part.ClearField("node")
    for node in graph.nodes:
        if node.name in random_nodes and node.op_type == "Gather":
            part.node.extend(_random_again(graph, node, random_nodes[node.name]))
        else:
            part.node.append(node)
    prune(part)
    if any(tables.intersection(node.input) for node in part.node):
        raise InconclusiveError(
            "A remedy has changed a random node, so the model was not written.",
            "Export the model with its noise as an input.",
        )
    part.ClearField("input")
    kept = {*graph.inputs, *(tensor.name for tensor in part.initializer)} - tables
    part.input.extend(value for value in graph.model.graph.input if value.name in kept)
    return Graph(model, graph.weights_folder)


def built_and_recorded(saved: Draft, session: Session) -> Draft:
    """Checks that the saved file builds as it is, and gives it recorded draws to be run on."""
    graph, profiles = saved.graph, saved.problem.profiles
    if not graph.random:
        return saved
    feeds = {name: saved.problem.samples[0].feeds[name] for name in graph.inputs}
    nodes = frozenset(range(len(graph.nodes)))
    outcome = session.engines.oracle(graph)(
        Experiment(nodes, graph.outputs, feeds, {}, saved.config, profiles, build_only=True)
    )
    if outcome.failed:
        raise InconclusiveError(
            f"The changed model works on recorded draws, and not with its own: {outcome.said}.",
            "Export the model with its noise as an input.",
        )
    return dataclasses.replace(saved, graph=recorded(graph))


def _table_of(node: onnx.NodeProto) -> str:
    return f"{node.name}/recorded draws"


def _drawn(node: onnx.NodeProto, graph: Graph, rng: np.random.Generator) -> np.ndarray:
    given = {attribute.name: attribute.f for attribute in node.attribute}
    if "Normal" in node.op_type:
        values = given.get("mean", 0.0) + given.get("scale", 1.0) * rng.standard_normal(_DRAWS)
    else:
        low, high = given.get("low", 0.0), given.get("high", 1.0)
        values = low + (high - low) * rng.random(_DRAWS)
    return values.astype(numpy_type(graph.element_type(node.output[0])))


def _random_again(
    graph: Graph, gather: onnx.NodeProto, original: onnx.NodeProto
) -> list[onnx.NodeProto]:
    """A split may have left behind the tensor whose shape it took, and a conversion its type."""
    node = onnx.NodeProto()
    node.CopyFrom(original)
    result = node.output[0] = gather.output[0]
    own_type, nodes = graph.element_type(_table_of(original)), [node]
    if node.input and graph.element_type(node.input[0]) != own_type:
        shape, node.input[0] = f"{result}/shape", f"{result}/like"
        nodes[:0] = (
            helper.make_node("Shape", [gather.input[1]], [shape], shape),
            helper.make_node("ConstantOfShape", [shape], node.input, node.input[0]),
        )
        if all(attribute.name != "dtype" for attribute in node.attribute):
            node.attribute.append(helper.make_attribute("dtype", own_type))
    if (element := graph.element_type(result)) != own_type:
        node.output[0] = f"{result}/drawn"
        nodes.append(helper.make_node("Cast", node.output, [result], node.output[0], to=element))
    return nodes
