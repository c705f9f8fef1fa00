"""A small stand-in for all the values that a quantiser reads, which keeps their extremes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.quantisation.grid import Grid
from bisect_trt.quantisation.loss import masks

_DRAWN = 1024
_EXTREMES = 64


@dataclass(frozen=True, eq=False)
class Values:
    """A tensor's largest values and a random draw of the rest, each with what it counts for."""

    values: np.ndarray
    counts: np.ndarray
    grid: Grid  # The quantiser's own, for each of these values.
    peaks: np.ndarray  # The largest magnitude in each channel, if the samples agree on channels.
    mask: float = 0.0  # A mask's value, such as -1e9. Those are not among `values`.

    def error(self, grid: Grid | None = None) -> float:
        """The relative error that a grid makes right here, whatever comes of it at the outputs."""
        apart = (grid or self.grid).round_trip(self.values) - self.values
        signal = float(self.counts @ np.square(self.values))
        return (float(self.counts @ np.square(apart)) / signal) ** 0.5 if signal else 0.0


def summarise(tensor: np.ndarray, grid: Grid, channel_axis: int | None) -> Values:
    tensor = np.atleast_1d(tensor)
    size = np.abs(tensor, dtype=np.float32)
    flat = size.reshape(-1)
    picked, counts = np.arange(min(flat.size, _DRAWN)), np.ones(min(flat.size, _DRAWN))
    if flat.size > _DRAWN:
        drawn = np.random.default_rng(0).integers(flat.size, size=_DRAWN)
        top = np.flatnonzero(flat > np.sort(flat[drawn])[-4])
        if top.size > _EXTREMES:
            top = top[np.argpartition(flat[top], -_EXTREMES)[-_EXTREMES:]]
        top = np.union1d(top, [tensor.argmin(), tensor.argmax()])
        drawn = drawn[~np.isin(drawn, top)]
        picked = np.concatenate([top, drawn])
        counts = np.repeat([1, (flat.size - top.size) / drawn.size], [top.size, drawn.size])
    where = np.unravel_index(picked, tensor.shape)
    values = tensor[where].astype(np.float64)
    mask = masks(values) | np.isinf(values)
    usable = ~mask & ~np.isnan(values)
    peaks = np.empty(0, np.float32)
    if channel_axis is not None and tensor.ndim > 1 and not mask.any():
        others = tuple(np.delete(np.arange(tensor.ndim), channel_axis))
        peaks = size.max(others, initial=0)
    return Values(
        values[usable],
        counts[usable],
        grid.at(tuple(index[usable] for index in where)),
        peaks,
        float(np.nan_to_num(max(values[mask], key=abs, default=0.0))),
    )


def merged(parts: Sequence[Values]) -> Values:
    """Of one quantiser, over several samples."""
    scale = np.concatenate([part.grid.scale for part in parts])
    zero = np.concatenate([part.grid.zero for part in parts])
    alike = len({part.peaks.shape for part in parts}) == 1
    return Values(
        np.concatenate([part.values for part in parts]),
        np.concatenate([part.counts for part in parts]),
        Grid(parts[0].grid.dtype, scale, zero, axis=0),
        np.max([part.peaks for part in parts], axis=0) if alike else np.empty(0, np.float32),
        max((part.mask for part in parts), key=abs),
    )
