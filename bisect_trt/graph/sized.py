"""Operators that pick rows by the data, so that no shape tells how many they give."""

from __future__ import annotations

import onnx

from bisect_trt.graph.index import all_nodes

SIZED_BY_DATA = frozenset({"Compress", "NonMaxSuppression", "NonZero", "Unique"})


def picks_rows(node: onnx.NodeProto) -> bool:
    """Itself, or in a body."""
    return any(inner.op_type in SIZED_BY_DATA for inner in all_nodes([node]))
