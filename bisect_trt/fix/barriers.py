"""Operators that change no value, and that an engine may be unable to fuse across."""

from __future__ import annotations

from collections.abc import Callable

import onnx
from onnx import TensorProto, helper

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.types import numpy_type
from bisect_trt.numerics.rounding import is_float

_FAR = 2**62


def two_negations(site: Site, tensor: str) -> str:
    require(is_float(numpy_type(site.element_type(tensor))))
    return site.op("Neg", site.op("Neg", tensor))


def gather_of_all_rows(site: Site, tensor: str) -> str:
    require(site.rank(tensor) and site.opset >= 11)
    rows = site.op("Gather", site.op("Shape", tensor), site.integers(0))
    return site.op("Gather", tensor, site.op("Range", site.integers(0), rows, site.integers(1)))


def two_reversals(site: Site, tensor: str) -> str:
    require(site.rank(tensor) and site.opset >= 10)
    bounds = [site.integers([value]) for value in (-1, -_FAR, -1, -1)]
    return site.op("Slice", site.op("Slice", tensor, *bounds), *bounds)


def branch(site: Site, tensor: str) -> str:
    """Both branches give the tensor back, but which is taken is only known from its values."""
    element = site.element_type(tensor)
    require(is_float(numpy_type(element)) and site.opset >= 11)
    first = site.op("Gather", site.op("Reshape", tensor, site.integers([-1])), site.integers(0))
    positive = site.op("Greater", site.op("Cast", first, to=TensorProto.FLOAT), site.number(0))

    def body(*op_types: str) -> onnx.GraphProto:
        result = tensor
        for op_type in op_types:
            result = site.op(op_type, result)
        nodes = [site.nodes.pop() for _ in op_types][::-1]
        return helper.make_graph(
            nodes, result, [], [helper.make_tensor_value_info(result, element, None)]
        )

    return site.op("If", positive, then_branch=body("Identity"), else_branch=body("Neg", "Neg"))


# The cheapest to run come first.
BARRIERS: dict[str, Callable[[Site, str], str]] = {
    "two negations": two_negations,
    "two reversals": two_reversals,
    "a Gather of all rows": gather_of_all_rows,
    "an If": branch,
}
# Pointwise operators join the kernel before them, and so only make a race on TensorRT-RTX rarer.
BARRIERS_TO_A_RACE = ("a Gather of all rows", "two reversals", "an If", "two negations")
