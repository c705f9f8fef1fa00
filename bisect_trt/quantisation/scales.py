"""Better grids for a quantiser. Each keeps its type, and a zero point of zero stays zero."""

from __future__ import annotations

import dataclasses

import numpy as np

from bisect_trt.graph.types import numpy_type, opset_of
from bisect_trt.quantisation.grid import Grid
from bisect_trt.quantisation.quantisers import Quantiser, channel_axis
from bisect_trt.quantisation.values import Values
from bisect_trt.quantisation.variants import Variants

_SHARES_OF_THE_PEAK = (1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.3)
_SHARES_IN_FOUR_BITS = (1.0, 0.94, 0.88, 0.82, 0.76)  # With more bits, a channel is best unclipped.
# The user calibrated on more data than we have, so a scale must cut the error by this much.
_GAIN_FOR_ACTIVATIONS = 1.5
_GAIN_FOR_WEIGHTS = 1.03  # All of a weight is known.
_PER_CHANNEL_FROM_OPSET = 13


def better_scale(variants: Variants, quantiser: Quantiser, seen: Values) -> Grid | None:
    """With as many scales as it has now. None if there is little to gain."""
    grid = quantiser.grid
    if seen.mask or not seen.values.size:
        return None
    if grid.per != "tensor":
        if not quantiser.is_weight:
            return None
        return _for_weight(variants, quantiser, grid, seen.error())
    low, high = (np.full(grid.scale.shape, end) for end in (seen.values.min(), seen.values.max()))
    dtype = _scale_type(variants, quantiser)
    fits = [_covering(grid, low * share, high * share, dtype) for share in _SHARES_OF_THE_PEAK]
    best = min(fits, key=seen.error)
    gain = _GAIN_FOR_WEIGHTS if quantiser.is_weight else _GAIN_FOR_ACTIVATIONS
    # A weight that the draw leaves out may be clipped too, so a small gain there is not real.
    return best if seen.error(best) * max(gain, 1.2) < seen.error() else None


def per_channel(variants: Variants, quantiser: Quantiser, seen: Values) -> Grid | None:
    """For a weight with one scale. TensorRT takes no such thing for an activation."""
    graph, grid = variants.graph, quantiser.grid
    if not quantiser.is_weight or grid.per != "tensor" or grid.bits != 8 or seen.peaks.size < 2:
        return None
    standard = graph.nodes[quantiser.pairs[0].dequantise].op_type == "DequantizeLinear"
    axis = channel_axis(graph, quantiser, variants.float_values(quantiser).ndim)
    if axis is None or not standard or opset_of(graph.model) < _PER_CHANNEL_FROM_OPSET:
        return None
    each = np.ones(seen.peaks.size, np.float32)
    wide = Grid(grid.dtype, each * grid.scale.item(), each * grid.zero.item(), axis)
    return _for_weight(variants, quantiser, wide, seen.error())


def _for_weight(variants: Variants, quantiser: Quantiser, grid: Grid, now: float) -> Grid | None:
    """Fits each channel or block by itself."""
    values = variants.float_values(quantiser)
    dtype = _scale_type(variants, quantiser)

    def each(reduce: np.ufunc, array: np.ndarray) -> np.ndarray:
        if grid.per == "block":
            return reduce.reduceat(
                array, np.arange(0, array.shape[grid.axis], grid.block), grid.axis
            )
        others = tuple(np.delete(np.arange(array.ndim), grid.axis))
        return reduce.reduce(array, others).reshape(grid.scale.shape)

    low, high = each(np.minimum, values), each(np.maximum, values)
    shares = _SHARES_IN_FOUR_BITS if grid.bits < 8 else (1.0,)
    fits = [_covering(grid, low * share, high * share, dtype) for share in shares]
    errors = np.array([each(np.add, np.square(fit.round_trip(values) - values)) for fit in fits])
    best = errors.argmin(0)
    error = np.sqrt(errors.min(0).sum() / max(np.square(values).sum(), 1e-30))
    if not error * _GAIN_FOR_WEIGHTS < now:
        return None
    scale, zero = np.choose(best, [f.scale for f in fits]), np.choose(best, [f.zero for f in fits])
    return dataclasses.replace(grid, scale=scale, zero=zero)


def _covering(grid: Grid, low: np.ndarray, high: np.ndarray, dtype: np.dtype) -> Grid:
    """The finest grid of this kind that reaches from `low` to `high`."""
    first, last = grid.limits
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    if grid.starts_at_zero and (first == 0 or not low.any()):
        low = np.zeros_like(low)
    centred = first < 0 and not grid.zero.any()
    span = np.maximum(-low, high) / last if centred else (high - low) / (last - first)
    # TensorRT refuses a scale of zero, and the model may keep its scales in FP16.
    scale = np.asarray(span).astype(dtype).astype(np.float32)
    scale = np.where((scale > 0) & np.isfinite(scale), scale, grid.scale)
    zero = np.zeros_like(scale) if centred else np.clip(np.rint(first - low / scale), first, last)
    return dataclasses.replace(grid, scale=scale, zero=np.asarray(zero, np.float32))


def _scale_type(variants: Variants, quantiser: Quantiser) -> np.dtype:
    graph = variants.graph
    element = graph.element_type(graph.nodes[quantiser.pairs[0].dequantise].input[1])
    return numpy_type(element) if element else np.dtype(np.float32)
