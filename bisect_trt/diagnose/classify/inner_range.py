"""Tests whether a node is wrong because a value inside it leaves the range of its 16-bit type.

Halving an input changes no digit, so a kernel that is simply wrong stays wrong. One that is wrong
for large values only does not pass either, unless they are large enough to overflow in it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np
import onnx

from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.rounding import convert, is_float, largest_finite, largest_magnitude
from bisect_trt.thresholds import LONG_SUM, SUDDEN_FALL
from bisect_trt.trial import Observation, Trial

_MOST_HALVINGS = 64  # From the end of BF16's range to its square root. Each is a run, not a build.
_PRODUCTS = frozenset("Conv ConvTranspose DeformConv Einsum FusedMatMul Gemm MatMul".split())
_SQUARES = frozenset("GlobalLpPool LRN LpPool ReduceL2".split())
_SUMS = frozenset(
    """AveragePool CumSum GlobalAveragePool Mean ReduceLogSum ReduceMean ReduceSum Sum""".split()
)
# By the factor in the exponent.
_EXPONENTIALS = {
    **dict.fromkeys("Celu Elu LogSoftmax ReduceLogSumExp Selu Sigmoid Softmax Softplus".split(), 1),
    **dict.fromkeys("Cosh Sinh Swish".split(), 1),
    **dict.fromkeys("Gelu Mish Tanh".split(), 2),
}


def _excess(observation: Observation) -> float:
    """Infinite if there is no answer to judge."""
    found = observation.comparisons.values()
    return max((c.excess if c.right or c.wrong else math.inf for c in found), default=math.inf)


def is_right(observation: Observation) -> bool:
    return _excess(observation) <= 1


def scaled_into_range(trial: Trial, observation: Observation, index: int) -> dict[str, int]:
    """What to divide the node's inputs by for the same engine to be right. Empty if nothing."""
    if index not in trial.expected.formats:
        return {}
    node, limit = trial.graph.nodes[index], largest_finite(trial.expected.formats[index])
    read = trial.expected.ask(trial.graph.reads[index], Question()).tensors
    values = {name: value for name, value in read.items() if is_float(value.dtype) and value.size}
    feeds = dict(trial.experiment.feeds)
    results = math.prod(trial.expected.facts[trial.graph.writes[index][0]].shape) or 1
    divisors: dict[str, int] = {}
    for _ in range(_MOST_HALVINGS if values.keys() & feeds.keys() else 0):
        with np.errstate(over="ignore", invalid="ignore"):
            reach = _reach(node, [values[name] for name in node.input if name in values], results)
        if not reach > limit:
            break
        name = max((n for n in values if n in feeds), key=lambda n: largest_magnitude(values[n]))
        values[name] = np.asarray(values[name] / 2)
        feeds[name] = convert(values[name], feeds[name].dtype)
        divisors[name] = 2 * divisors.get(name, 1)
        before, observation = _excess(observation), trial.but(feeds=dict(feeds)).observe()
        if _excess(observation) <= max(min(before / SUDDEN_FALL, LONG_SUM), 1):
            return divisors
    return {}


def _reach(node: onnx.NodeProto, operands: Sequence[np.ndarray], results: int) -> float:
    """About the most that a value inside can be, however the kernel orders its work."""
    op_type, terms = node.op_type, _terms(node, operands[0], results)
    if len(operands) > 1 and (op_type in _PRODUCTS or op_type.endswith("Attention")):
        ranked = sorted(operands, key=largest_magnitude, reverse=True)
        one, other, *rest = ranked if op_type == "Einsum" else operands[:2]
        terms = math.ceil(math.sqrt(one.size * other.size / results))
        return float(
            (_largest(one, terms) * _largest(other, terms)).sum()
            * math.prod(max(largest_magnitude(value), 1) for value in rest)
        )
    if op_type in _SQUARES or "Norm" in op_type:
        power = next((a.i for a in node.attribute if a.name == "p"), 2)
        return max(float((_largest(value, terms) ** power).sum()) for value in operands)
    if op_type in _SUMS or op_type == "Einsum":
        return sum(float(_largest(value, terms).sum()) for value in operands)
    if op_type in _EXPONENTIALS:
        return float(np.exp(_EXPONENTIALS[op_type] * _largest(operands[0], terms)).sum())
    if op_type == "ReduceProd":
        return float(_largest(operands[0], terms).clip(1).prod())
    return 0.0


def _terms(node: onnx.NodeProto, data: np.ndarray, results: int) -> int:
    """At most how many elements go into one result."""
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in node.attribute}
    if "kernel_shape" in attributes:
        return int(math.prod(attributes["kernel_shape"]))
    if node.op_type in ("LpNormalization", "Softmax", "LogSoftmax"):
        return int(data.shape[attributes.get("axis", -1)])
    if "LayerNorm" in node.op_type or "RMSNorm" in node.op_type:
        return math.prod(data.shape[attributes.get("axis", -1) :])
    if node.op_type == "InstanceNormalization":
        return math.prod(data.shape[2:])
    if "Norm" in node.op_type or node.op_type == "CumSum":
        return data.size
    return int(attributes.get("size", max(data.size // results, 1)))


def _largest(array: np.ndarray, count: int) -> np.ndarray:
    """That many finite magnitudes, in order, and repeated if there are fewer."""
    magnitudes = np.nan_to_num(np.abs(array.reshape(-1)), posinf=0)
    return np.resize(np.sort(magnitudes)[::-1][:count], count).astype(np.float64)
