"""Names the node of a branch that builds alone, and fails only inside an If."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper

from bisect_trt.core.experiment import Experiment
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reduce.failures import Failure
from bisect_trt.graph.extract import extract
from bisect_trt.graph.index import Graph, bodies
from bisect_trt.trial import Trial

_MOST_OPERATORS = 24  # Each costs a small build.
_CONDITION = "/condition"


def failing_in_a_branch(
    fault: Fault, branch: Graph, feeds: Mapping[str, np.ndarray]
) -> Fault | None:
    """Puts one node of each operator into an If of its own. `branch` is the body as a model."""
    if fault.cut is None or not fault.cut.experiment.build_only:
        return None
    context, config = fault.trial.context, fault.cut.experiment.config
    failure = Failure.of(context.graph, fault.cut.attempt())
    everything = frozenset(range(len(branch.nodes)))
    trial = Trial(
        context.for_graph(branch, context.listener),
        Experiment(everything, branch.outputs, feeds, config=config),
    )
    plain = [i for i in sorted(everything - branch.derived) if not any(bodies(branch.nodes[i]))]
    by_operator = {branch.nodes[index].op_type: index for index in reversed(plain)}
    for index in sorted(by_operator.values())[:_MOST_OPERATORS]:
        if (cut := trial.cut([index])) is None:
            continue
        graph = Graph(_in_an_if(extract(branch, cut.experiment).model), branch.weights_folder)
        given = {**cut.experiment.feeds, _CONDITION: np.array(True)}
        alone = Experiment(frozenset({0}), graph.outputs, given, config=config, build_only=True)
        if failure.resembles(graph, context.for_graph(graph, context.listener).oracle(alone)):
            return Fault(trial, fault.kind, frozenset({index}))
    return None


def _in_an_if(model: onnx.ModelProto) -> onnx.ModelProto:
    """Both branches get the model's nodes."""
    part = model.graph
    made = {name for node in part.node for name in node.output if name}

    def branch(side: str) -> onnx.GraphProto:
        body = onnx.GraphProto(name=side, node=part.node, output=part.output)
        for item in (*body.node, *body.output):
            item.name = f"{side}/{item.name}"
        for node in body.node:
            for names in (node.input, node.output):
                names[:] = [f"{side}/{name}" if name in made else name for name in names]
        return body

    results = [value.name for value in part.output]
    choice = helper.make_node(
        "If", [_CONDITION], results, "If", then_branch=branch("then"), else_branch=branch("else")
    )
    part.ClearField("node")
    part.ClearField("value_info")
    part.node.append(choice)
    part.input.append(helper.make_tensor_value_info(_CONDITION, onnx.TensorProto.BOOL, ()))
    return model
