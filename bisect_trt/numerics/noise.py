"""Where a healthy engine may round, and which decisions that rounding could turn."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence

import numpy as np
import onnx

from bisect_trt.numerics.chunks import chunks
from bisect_trt.numerics.contenders import ranked_axis
from bisect_trt.numerics.rounding import is_float
from bisect_trt.thresholds import PUSH_DISTANCE

# These move, choose or negate values, so no engine rounds in them.
EXACT_OPS = frozenset(
    """Abs Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand
    Flatten Gather GatherElements GatherND GlobalMaxPool Identity Max MaxPool Min Neg
    Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Slice SpaceToDepth Split
    Squeeze Tile TopK Transpose Trilu Unsqueeze Where""".split()
)
# Tensor cores round what these read. Each is held to the probe of the operator that it maps to.
PRODUCTS = {
    **dict.fromkeys("Einsum Gemm MatMul".split(), "MatMul"),
    **dict.fromkeys("Conv ConvTranspose".split(), "Conv"),
}
# These may hide a matrix product, so they round what they read and what they give.
HOLD_PRODUCTS = frozenset("Attention DeformConv GRU LSTM RNN".split())
# An engine computes these as plainly as the operators that are probed. Others are trusted less.
ORDINARY_OPS = frozenset(
    """Add AveragePool BatchNormalization Cast DequantizeLinear Div Elu Erf Exp GlobalAveragePool
    GroupNormalization HardSigmoid HardSwish InstanceNormalization LayerNormalization LeakyRelu
    Log LogSoftmax Mean Mul PRelu Pow RMSNormalization Reciprocal ReduceL2 ReduceMean ReduceSum
    Resize Sigmoid Softmax Softplus Sqrt Sub Sum Tanh Gelu Ceil Floor Round Sign""".split()
)
_RANKING_INPUT = {"ArgMax": 0, "ArgMin": 0, "Hardmax": 0, "TopK": 0, "NonMaxSuppression": 1}
_RESIZING_OPS = frozenset({"Concat", "Pad", "ScatterND", "Slice", "Split"})
_THRESHOLD_OPS = frozenset(
    """Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual Less LessOrEqual Mod
    NonZero QuantizeLinear Round Shrink Sign ThresholdedRelu""".split()
)


def terms_of(product: onnx.NodeProto, shapes: Sequence[tuple[int, ...]]) -> int:
    """How many terms are added up for each of its results."""
    attributes = {a.name: onnx.helper.get_attribute_value(a) for a in product.attribute}
    if product.op_type == "Conv":
        return math.prod(shapes[1][1:])
    if product.op_type == "ConvTranspose":
        shared = attributes.get("group", 1) * math.prod(attributes.get("strides", ()))
        return int(shapes[1][0] * math.prod(shapes[1][2:]) // shared)
    if product.op_type != "Einsum":
        return shapes[0][0 if attributes.get("transA") else -1]
    operands, arrow, result = attributes["equation"].decode().replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for letters, shape in zip(operands.split(","), shapes, strict=True):
        before, _, after = letters.partition("...")
        sizes.update(zip(before, shape, strict=False))
        sizes.update(zip(after[::-1], shape[::-1], strict=False))
    kept = result if arrow else [letter for letter in sizes if operands.count(letter) == 1]
    return math.prod(size for letter, size in sizes.items() if letter not in kept)


def decides(node: onnx.NodeProto, result: object) -> bool:
    """Whether a tiny change in what the node reads can make a large one in its result."""
    if node.op_type == "Cast":
        return isinstance(result, np.ndarray) and not (
            is_float(result.dtype) and result.dtype.itemsize > 1
        )
    return may_decide(node)


def may_decide(node: onnx.NodeProto) -> bool:
    by_modelopt = node.op_type.startswith("TRT_") and "Quantize" in node.op_type
    return by_modelopt or node.op_type in (*_THRESHOLD_OPS, *_RANKING_INPUT, "Cast")


def rows_picked(node: onnx.NodeProto, results: Sequence[np.ndarray]) -> set[int]:
    """How many rows a ranking picks. Zero stands for a label, and nothing for any other node."""
    if node.op_type == "TopK":
        return {results[0].shape[ranked_axis(node)]}
    if node.op_type == "NonMaxSuppression":
        return {len(results[0])}
    return {0} if node.op_type in _RANKING_INPUT else set()


def rows_after_resizing(
    node: onnx.NodeProto, operands: Sequence[object], results: Sequence[object], counts: set[int]
) -> set[int]:
    """How many rows there are once this node has cut picked rows short, or padded them."""
    if node.op_type not in _RESIZING_OPS:
        return set()
    found: set[int] = set()
    data = operands if node.op_type in ("Concat", "ScatterND") else operands[:1]
    for operand, result in itertools.product(data, results):
        before, after = getattr(operand, "shape", ()), getattr(result, "shape", ())
        if len(before) == len(after):
            found.update(
                new for old, new in zip(before, after, strict=True) if old in counts and old > 1
            )
    return found


def push(
    node: onnx.NodeProto,
    position: int,
    exact: np.ndarray,
    rounded: Sequence[np.ndarray],
    value: np.ndarray,
) -> np.ndarray | float:
    """A shift of several times an input's noise. One way or the other, it turns each close call.

    It is for `value`, which earlier pushes may have moved. An element that no rounding moves is
    not shifted, so identical inputs get no excuse.
    """
    if not rounded or not is_float(exact.dtype):
        return 0.0
    shift = np.empty(exact.shape, exact.dtype if exact.itemsize > 4 else np.float32)
    with np.errstate(invalid="ignore"):
        for out, right, *runs in chunks(shift, exact, *rounded):
            moved = np.max([np.abs(run - right) for run in runs], axis=0)
            out[:] = PUSH_DISTANCE * np.nan_to_num(moved, posinf=0)
    if not shift.any():
        return 0.0
    if node.op_type not in _RANKING_INPUT:
        return -shift if position else shift
    if position != _RANKING_INPUT[node.op_type] or not exact.ndim:
        return shift
    # Neighbours in rank go opposite ways, so each close pair swaps in one of the two directions.
    axis = ranked_axis(node)
    odd = np.zeros(exact.shape, bool)
    every_second = value.argsort(axis).swapaxes(axis, 0)[1::2]
    np.put_along_axis(odd.swapaxes(axis, 0), every_second, values=True, axis=0)
    if _is_ranked_already(exact, axis):  # A second push would swap back what the first has swapped.
        with np.errstate(invalid="ignore"):
            shift[np.abs(value - exact) >= shift / 2] = 0
    return np.negative(shift, out=shift, where=~odd)


def _is_ranked_already(scores: np.ndarray, axis: int) -> bool:
    """Whether they fall or rise all along, but for those that were struck out."""
    rows = np.moveaxis(scores, axis, -1).reshape(-1, scores.shape[axis])
    for row in rows:
        steps = np.diff(row[np.isfinite(row) & (row != 0)])
        if (steps > 0).any() and (steps < 0).any():
            return False
    return True
