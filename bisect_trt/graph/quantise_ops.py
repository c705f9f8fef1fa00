"""The operators that quantise and dequantise: ONNX's, and those that ModelOpt exports."""

from __future__ import annotations

QUANTISING = frozenset(
    """QuantizeLinear TRT_FP8QuantizeLinear TRT_INT4QuantizeLinear TRT_MXFP8QuantizeLinear
    TRT_FP4DynamicQuantize TRT_MXFP8DynamicQuantize""".split()
)
DEQUANTISING = frozenset(
    """DequantizeLinear TRT_FP8DequantizeLinear TRT_INT4DequantizeLinear
    TRT_MXFP8DequantizeLinear""".split()
)
