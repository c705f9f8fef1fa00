"""Why a quantiser loses what it does, in numbers."""

from __future__ import annotations

import dataclasses

import numpy as np

from bisect_trt.core.findings import QuantiserCause, QuantiserInfo
from bisect_trt.quantisation.quantisers import Quantiser
from bisect_trt.quantisation.values import Values

_BINS = 48
_WASTED = 0.5  # Values that fill less of the range than this lose a whole bit to the scale alone.
_UNLIKE = 3.0  # A channel this many times the median one costs the others over a bit and a half.
_FEW_CHANNELS = 0.02  # Up to this share of large channels are outliers, and more are a spread.


def with_cause(info: QuantiserInfo, quantiser: Quantiser, seen: Values) -> QuantiserInfo:
    """Where there are several scales, values are told as shares of their own range's end."""
    if not seen.values.size:
        return info
    grid, counts = seen.grid, seen.counts / seen.counts.sum()
    first, last = grid.limits
    scale = grid.scale.astype(np.float64)
    low, high = (first - grid.zero) * scale, (last - grid.zero) * scale
    unit = 1.0 if quantiser.grid.per == "tensor" else np.maximum(-low, high).clip(1e-30)
    step = grid.step_at(seen.values)
    clipped = (seen.values < low - step / 2) | (seen.values > high + step / 2)
    squares = counts * np.square(grid.round_trip(seen.values) - seen.values)
    values, ends = seen.values / unit, (float(np.min(low / unit)), float(np.max(high / unit)))

    peaks = seen.peaks[seen.peaks > 0] if quantiser.grid.per == "tensor" else np.empty(0)
    usual = float(np.median(peaks)) if peaks.size > 2 else 0.0
    large = np.count_nonzero(peaks > max(_UNLIKE * usual, peaks.max(initial=0) / 2)) if usual else 0
    cause: QuantiserCause = "coarse steps"
    if squares[clipped].sum() > squares.sum() / 2:
        cause = "clipping"
    elif seen.mask:
        cause = "mask value"
    elif large and np.abs(values).max() >= _WASTED * max(-ends[0], ends[1]):
        few = large <= max(1, _FEW_CHANNELS * peaks.size)
        cause = "outlier channel" if few else "unlike channels"

    shown = (float(values.min()), float(values.max()))
    shares = np.histogram(values, _BINS, shown, weights=counts)[0] if np.ptp(values) else [1.0]
    by_channel = cause in ("outlier channel", "unlike channels")
    return dataclasses.replace(
        info,
        cause=cause,
        range=_finite(*ends),
        values=shown,
        typical=_median(np.abs(values), np.where(values == 0, 0.0, counts)),
        step=_finite(_median(step / unit, counts))[0],
        clipped=float(counts[clipped].sum()),
        local_error=_finite(seen.error())[0],
        mask=seen.mask,
        channel=int(seen.peaks.argmax()) if by_channel else None,
        channel_peaks=(float(peaks.max()), usual) if by_channel else (),
        histogram=tuple(float(f"{share:.3g}") for share in shares),
    )


def _median(values: np.ndarray, counts: np.ndarray) -> float:
    order = np.argsort(values)
    running = np.cumsum(counts[order])
    return float(values[order[np.searchsorted(running, running[-1] / 2)]])


def _finite(*numbers: float) -> tuple[float, ...]:
    """Calibrating on a mask can leave a scale of infinity, which JSON cannot hold."""
    return tuple(np.nan_to_num(np.array(numbers, np.float32)).tolist())
