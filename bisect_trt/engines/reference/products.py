"""What tensor cores do to a product, for a pass that gives the error of a conversion."""

from __future__ import annotations

import math
from typing import Any

from onnx import TensorProto

from bisect_trt.engines.reference.perturbed import Formats, is_wide_float
from bisect_trt.engines.reference.stored import apply
from bisect_trt.graph.types import PRECISION_TYPES, numpy_type
from bisect_trt.numerics import noise
from bisect_trt.numerics.rounding import MANTISSA_BITS, jitter, round_mantissa, through
from bisect_trt.thresholds import HALF_SUM_SPLIT, HALF_SUM_STEP

# In powers of two, how much more `jitter` moves a value than rounding to as many bits does.
_JITTER_OVER_ROUNDING = 0.45
_HALF_BITS = MANTISSA_BITS["float16"]


def operands(formats: Formats, index: int, values: list[Any]) -> list[Any]:
    """`values` are all that the node reads, and have been held to its type already."""
    graph, question = formats.graph, formats.question
    node = graph.nodes[index]
    if node.op_type not in noise.PRODUCTS:
        return values

    in_float32 = formats.type_of(index, node.output[0]) == TensorProto.FLOAT

    def rounded(value: Any) -> Any:
        if node.name in question.scaled:
            return apply(round_mantissa, value, _HALF_BITS, None)
        if node.name in question.summed:
            low = PRECISION_TYPES.get(formats.precision) or graph.element_type(node.output[0])
            return apply(through, value, numpy_type(low))
        if in_float32 and question.product_bits < 23:
            return apply(round_mantissa, value, question.product_bits, None)
        return value

    return [
        rounded(value) if name in node.input[:2] and is_wide_float(value) else value
        for name, value in zip(graph.reads[index], values, strict=True)
    ]


def results(formats: Formats, index: int, values: list[Any], exact: list[Any]) -> list[Any]:
    """Seeded noise stands in for the roundings of a sum in FP16."""
    node, question = formats.graph.nodes[index], formats.question
    if node.op_type not in noise.PRODUCTS:
        return exact
    is_scaled = node.name in question.scaled
    if not is_scaled and formats.type_of(index, node.output[0]) != TensorProto.FLOAT16:
        return exact
    given = dict(zip(formats.graph.reads[index], values, strict=True))
    terms = noise.terms_of(node, [given[name].shape for name in node.input if name])
    (result,) = exact
    if question.half_sums and terms > HALF_SUM_STEP:
        lost = math.log2(min(terms, HALF_SUM_SPLIT) / HALF_SUM_STEP) / 2
        result = jitter(result, _HALF_BITS + _JITTER_OVER_ROUNDING - lost, index)
    return [round_mantissa(result, _HALF_BITS, None) if is_scaled else result]
