"""Counts a Loop's trips, where its condition follows from constants and counters alone."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
import onnx
from onnx import TensorProto

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.types import numpy_type

COUNTER_TYPES = (TensorProto.BOOL, TensorProto.INT32, TensorProto.INT64)
_OPERATORS: dict[str, Callable[..., np.ndarray]] = {
    "Add": np.add,
    "And": np.logical_and,
    "Equal": np.equal,
    "Greater": np.greater,
    "GreaterOrEqual": np.greater_equal,
    "Identity": np.asarray,
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Mul": np.multiply,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Sub": np.subtract,
}
Values = dict[str, np.ndarray]


def count_trips(site: Site, folded: Mapping[str, np.ndarray], most: int) -> int:
    """Declines a Loop whose trips depend on the data, or are more than `most`."""
    body = site.attribute("body")
    constants = _constants(site, body, folded)
    limit, condition = site.inputs[:2]
    require(not limit or limit in constants)
    last = constants[limit].item() if limit else most + 1
    if not condition:  # The body's own is then ignored.
        require(0 <= last <= most)
        return int(last)
    carried, trips = [constants.get(name) for name in site.inputs[1:]], 0
    while trips < last:
        require(carried[0] is not None)
        if not carried[0]:
            break
        require(trips < most)
        given = zip(body.input, (np.array(trips, np.int64), *carried), strict=True)
        known = {value.name: each for value, each in given if each is not None}
        known = _computed(body, {**constants, **known})
        carried = [known.get(value.name) for value in body.output[: len(carried)]]
        trips += 1
    return trips


def _constants(site: Site, body: onnx.GraphProto, folded: Mapping[str, np.ndarray]) -> Values:
    """The single integers and booleans among those that the Loop reads."""
    nodes = (node for node in body.node if node.op_type in (*_OPERATORS, "Cast"))
    names = {*site.inputs, *(value.name for value in body.output)}
    names.update(name for node in nodes for name in node.input)
    found = {}
    for name in names.difference(value.name for value in body.input):
        value = folded.get(name, site.constant(name))
        if value is not None and value.size == 1 and value.dtype.kind in "bi":
            found[name] = value
    return found


def _computed(body: onnx.GraphProto, known: Values) -> Values:
    for node in body.node:
        if node.domain or not all(name in known for name in node.input):
            continue
        operands = [known[name] for name in node.input]
        if node.op_type in _OPERATORS:
            known[node.output[0]] = _OPERATORS[node.op_type](*operands)
        elif node.op_type == "Cast":
            to = next(attribute.i for attribute in node.attribute if attribute.name == "to")
            if to in COUNTER_TYPES:
                known[node.output[0]] = operands[0].astype(numpy_type(to))
    return known
