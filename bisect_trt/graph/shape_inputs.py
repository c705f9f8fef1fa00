"""Which inputs TensorRT may take for shape tensors, and so build an engine for their values."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np
import onnx

from bisect_trt.graph.index import bodies, reads_of
from bisect_trt.graph.types import is_standard

_MOST_ELEMENTS = 64  # TensorRT's limit for a shape tensor.
_SIZED_BY_ALL_INPUTS = frozenset(
    "BlackmanWindow ConstantOfShape HammingWindow HannWindow MelWeightMatrix Range".split()
)
_SIZED_BY_LATER_INPUTS = frozenset(
    """AffineGrid CenterCropPad Col2Im CumSum DFT Expand MaxUnpool NonMaxSuppression OneHot Pad
    Reshape Resize STFT Slice Split Squeeze Tile TopK Trilu Unsqueeze Upsample""".split()
)


def could_be_shape(value: np.ndarray) -> bool:
    return value.dtype.kind in "iub" and value.size <= _MOST_ELEMENTS


def shape_inputs(graph: onnx.GraphProto, feeds: Mapping[str, np.ndarray]) -> set[str]:
    """Errs towards too many, which only costs a build. The nodes are in dependency order."""
    small = {name for name, value in feeds.items() if could_be_shape(value)}
    sizing: set[str] = set()
    for node in reversed(graph.node if small else ()):
        unknown = not is_standard(node) or any(bodies(node))
        passes_on = node.op_type not in ("Shape", "Size") and not sizing.isdisjoint(node.output)
        if unknown or passes_on or node.op_type in _SIZED_BY_ALL_INPUTS:
            sizing.update(reads_of(node))
        elif node.op_type in _SIZED_BY_LATER_INPUTS or node.op_type.startswith("Reduce"):
            sizing.update(node.input[1:])
    return small & sizing
