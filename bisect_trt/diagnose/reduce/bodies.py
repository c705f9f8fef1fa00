"""Narrows a fault in an If, Loop or Scan to the nodes of its body, by diagnosing the body alone."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from bisect_trt.core.experiment import Experiment
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.problem import Problem
from bisect_trt.diagnose.reduce.in_branch import failing_in_a_branch
from bisect_trt.graph.index import Graph, captures_of
from bisect_trt.graph.types import onnx_type
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.evaluation import Question, Reference
from bisect_trt.trial import Context, Trial

_MOST_ITERATIONS = 64
Values = Mapping[str, np.ndarray]


def look_inside(fault: Fault, diagnose: Callable[[Problem, Context], list[Fault]]) -> Fault | None:
    trial, graph = fault.trial, fault.trial.graph
    if len(fault.nodes) != 1 or graph.nodes[min(fault.nodes)].op_type not in ("If", "Loop", "Scan"):
        return None
    (index,), fails = fault.nodes, fault.kind == "unsupported"
    node = graph.nodes[index]
    values = _inputs(trial, graph.reads[index])
    if len(values) < len(graph.reads[index]):
        return None
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    if node.op_type == "If":
        taken, other = ("then", "else") if values[node.input[0]].all() else ("else", "then")
        # Both branches are built, and only one is run.
        sides = (taken, other) if fails else (taken,)
        bodies = [attributes[f"{side}_branch"] for side in sides]
    else:
        bodies = [attributes["body"]]

    for body in bodies:
        first = _first_iteration(node, attributes, body, values)
        inner = _standalone(graph, body, values, first)
        reference = trial.context.for_graph(inner, trial.listener).reference
        iterations = _iterations(node, attributes, body, inner, reference, values, first)
        samples = [
            Sample(f"iteration {count}", feeds)
            for count, feeds in enumerate(itertools.islice(iterations, _MOST_ITERATIONS))
        ]
        problem = Problem(inner, samples, trial.experiment.config)
        faults = diagnose(problem, trial.context) if samples else []
        for found in faults:
            if found.proven and found.nodes and (found.kind == "unsupported") == fails:
                return found
        if fails and node.op_type == "If" and not faults:
            if needs_the_if := failing_in_a_branch(fault, inner, samples[0].feeds):
                return needs_the_if
    return None


def _inputs(trial: Trial, names: tuple[str, ...]) -> dict[str, np.ndarray]:
    found = trial.expected.ask(names, Question()).tensors
    return {name: trial.as_fed(name, value) for name, value in found.items()}


def _standalone(graph: Graph, body: onnx.GraphProto, values: Values, first: Values) -> Graph:
    """What the body captures becomes a weight if it is constant outside, and an input if not."""
    model = onnx.ModelProto(
        ir_version=graph.model.ir_version, opset_import=graph.model.opset_import
    )
    model.functions.extend(graph.model.functions)
    model.graph.CopyFrom(body)
    model.graph.ClearField("input")
    inputs = dict(first)
    for name in dict.fromkeys(captures_of(body)):
        if name in graph.initializers:
            model.graph.initializer.append(graph.initializers[name])
        elif graph.is_derived(name):
            model.graph.initializer.append(numpy_helper.from_array(values[name], name))
        else:
            inputs[name] = values[name]
    for name, value in inputs.items():
        model.graph.input.append(helper.make_tensor_value_info(name, onnx_type(value.dtype), None))
    return Graph(model, graph.weights_folder)


def _first_iteration(
    node: onnx.NodeProto, attributes: dict, body: onnx.GraphProto, values: Values
) -> Values:
    names = [value.name for value in body.input]
    if node.op_type == "Loop":
        start = [np.array(0, np.int64), np.array(True), *(values[name] for name in node.input[2:])]
    else:
        scanned = attributes.get("num_scan_inputs", 0)
        states = [values[name] for name in node.input[: len(node.input) - scanned]]
        start = [*states, *(rows[0, ...] for rows in _scanned(node, attributes, values))]
    return dict(zip(names, start, strict=False))


def _scanned(node: onnx.NodeProto, attributes: dict, values: Values) -> list[np.ndarray]:
    count = attributes.get("num_scan_inputs", 0)
    axes = attributes.get("scan_input_axes", [0] * count)
    backward = attributes.get("scan_input_directions", [0] * count)
    names = node.input[len(node.input) - count :]
    return [
        np.moveaxis(values[name], axis, 0)[:: -1 if reverse else 1]
        for name, axis, reverse in zip(names, axes, backward, strict=True)
    ]


def _iterations(
    node: onnx.NodeProto,
    attributes: dict,
    body: onnx.GraphProto,
    inner: Graph,
    reference: Reference,
    values: Values,
    first: Values,
) -> Iterator[Values]:
    """What the body reads in each iteration, by the reference."""
    feeds = {name: first[name] if name in first else values[name] for name in inner.inputs}
    scanned = _scanned(node, attributes, values)
    trips = len(scanned[0]) if scanned else 1
    if node.op_type == "Loop":
        trips = int(values[node.input[0]].item()) if node.input[0] else _MOST_ITERATIONS
    for count in range(1, trips + 1):
        yield feeds
        if count == trips:
            return
        everything = Experiment(frozenset(range(len(inner.nodes))), inner.outputs, feeds)
        results = reference(everything, Question()).tensors
        outputs = [results.get(value.name) for value in body.output]
        if node.op_type == "Loop":
            following = [np.array(count), *outputs]
            if node.input[1:2] != [""] and not np.all(outputs[0]):
                return
        else:
            following = [
                *outputs[: len(first) - len(scanned)],
                *(rows[count, ...] for rows in scanned),
            ]
        changed = zip(first, following, strict=False)
        feeds = {**feeds, **{n: np.asarray(v, first[n].dtype) for n, v in changed if v is not None}}
