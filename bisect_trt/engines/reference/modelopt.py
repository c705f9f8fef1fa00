"""ModelOpt's Q/DQ operators, which only TensorRT has, as NVIDIA's docs define them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from bisect_trt.graph.index import reads_of
from bisect_trt.graph.quantise_ops import DEQUANTISING, QUANTISING

_FP8, _FP4, _E8M0 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn, ml_dtypes.float8_e8m0fnu
_RANGES: dict[Any, tuple[int, int]] = {_FP8: (-448, 448), _FP4: (-6, 6), ml_dtypes.int4: (-8, 7)}


def kernel_of(node: onnx.NodeProto) -> Callable[[Sequence[Any]], list[Any]] | None:
    """None for any other operator. ModelOpt also puts ONNX's two names into its own domain."""
    is_own = node.op_type.startswith("TRT_") or node.domain == "trt"
    if not is_own or node.op_type not in (QUANTISING | DEQUANTISING) - {"QuantizeLinear"}:
        return None
    attributes = {a.name: a.i for a in node.attribute}

    @np.errstate(all="ignore")
    def kernel(values: Sequence[Any]) -> list[Any]:
        given = dict(zip(reads_of(node), values, strict=True))
        x, *rest = (given[name].astype(np.float32) for name in node.input if name)
        if node.op_type.endswith("DynamicQuantize"):
            return _dynamic(x, rest, attributes)
        scale = _spread(rest[0], x.shape, attributes)
        if node.op_type in DEQUANTISING:
            return [np.asarray(x * scale)]
        return [_codes(x / scale, ml_dtypes.int4 if "INT4" in node.op_type else _FP8)]

    return kernel


def _dynamic(x: np.ndarray, rest: list[np.ndarray], attributes: dict[str, int]) -> list[Any]:
    """Each block gets its own scale: in FP8 under a second scale for FP4, or else a power of 2."""
    axis = attributes.get("axis", -1) % x.ndim
    block = attributes.get("block_size", 16 if rest else 32)
    peaks = np.maximum.reduceat(np.abs(x), np.arange(0, x.shape[axis], block), axis)
    if rest:
        codes, scales = _FP4, _codes(peaks / _RANGES[_FP4][1] / rest[0], _FP8)
        steps = scales.astype(np.float32) * rest[0]
    else:
        powers = np.ceil(np.log2(peaks / _RANGES[_FP8][1])).clip(-127, 127)
        codes, scales = _FP8, np.exp2(powers).astype(_E8M0)
        steps = scales.astype(np.float32)
    steps = _spread(steps, x.shape, {"block_size": block})
    return [_codes(np.where(steps > 0, x / steps, 0), codes), scales]


def _codes(steps: np.ndarray, dtype: Any) -> np.ndarray:
    held = np.clip(steps, *_RANGES[dtype])
    return np.asarray(np.rint(held) if dtype is ml_dtypes.int4 else held).astype(dtype)


def _spread(scale: np.ndarray, shape: tuple[int, ...], attributes: dict[str, int]) -> np.ndarray:
    """A scale for the tensor, for each channel or for each block, in a shape that broadcasts."""
    if scale.size == 1:
        return scale.reshape(())
    if scale.ndim < len(shape):
        axis = attributes["axis"] if "axis" in attributes else shape.index(scale.size)
        return scale.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))
    for axis, (blocks, size) in enumerate(zip(scale.shape, shape, strict=True)):
        if blocks != size:
            block = attributes.get("block_size") or -(-size // blocks)
            scale = scale.take(np.arange(size) // block, axis)
    return scale
