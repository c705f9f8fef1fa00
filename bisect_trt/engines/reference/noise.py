"""Where a healthy engine may round, and which decisions that rounding could turn."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import onnx

from bisect_trt.numerics.rounding import is_float
from bisect_trt.thresholds import PUSH_DISTANCE

# These move, choose or negate values, so no engine rounds in them.
EXACT_OPS = frozenset(
    """Abs Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout Expand
    Flatten Gather GatherElements GatherND GlobalMaxPool Identity Max MaxPool Min Neg
    Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Slice SpaceToDepth Split
    Squeeze Tile TopK Transpose Trilu Unsqueeze Where""".split()
)
# These round what they read as well: tensor cores do, and so does each step of a recurrence.
ROUNDS_INPUTS = frozenset(
    """Attention Conv ConvTranspose DeformConv Einsum GRU Gemm If LSTM Loop MatMul RNN
    Scan""".split()
)
_RANKING_INPUT = {"ArgMax": 0, "ArgMin": 0, "Hardmax": 0, "TopK": 0, "NonMaxSuppression": 1}
_THRESHOLD_OPS = frozenset(
    """Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual Less LessOrEqual Mod
    NonZero QuantizeLinear Round Shrink Sign ThresholdedRelu""".split()
)


def decides(node: onnx.NodeProto, result: object) -> bool:
    """Whether a tiny change in what the node reads can make a large one in its result."""
    if node.op_type == "Cast":
        return isinstance(result, np.ndarray) and not (
            is_float(result.dtype) and result.dtype.itemsize > 1
        )
    return node.op_type in _THRESHOLD_OPS or node.op_type in _RANKING_INPUT


def push(
    node: onnx.NodeProto, position: int, exact: np.ndarray, rounded: Sequence[np.ndarray]
) -> np.ndarray | float:
    """A shift of several times an input's noise. One way or the other, it turns each close call.

    An element that no rounding moves is not shifted, so identical inputs get no excuse.
    """
    if not rounded or not is_float(exact.dtype):
        return 0.0
    with np.errstate(invalid="ignore"):
        moved = np.nan_to_num(np.max([np.abs(run - exact) for run in rounded], axis=0), posinf=0)
    if not moved.any():
        return 0.0
    shift = PUSH_DISTANCE * moved
    if node.op_type not in _RANKING_INPUT:
        return -shift if position else shift
    if position != _RANKING_INPUT[node.op_type] or not exact.ndim:
        return shift
    # Neighbours in rank go opposite ways, so each close pair swaps in one of the two directions.
    default = 0 if node.op_type.startswith("Arg") else -1
    axis = next((a.i for a in node.attribute if a.name == "axis"), default)
    rank = exact.argsort(axis).argsort(axis)
    return np.where(rank % 2, shift, -shift)
