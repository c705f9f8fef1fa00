"""Makes other inputs of the same kind as a sample: spliced, cut short or with new tokens."""

from __future__ import annotations

import math
from collections.abc import Mapping

import numpy as np

from bisect_trt.fix.perturb import holds_measurements
from bisect_trt.graph.index import Graph, spread
from bisect_trt.inputs.interface import interface_of
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.numerics.rounding import is_float

# A piece is from this share of an input up to all of it. Short ones refine a hard input, and long
# ones get the search away from one that is only a little hard.
_SHORTEST_PIECE = 1 / 16
# Hard inputs mostly have common tokens in odd places, which more new ones would drown out.
_SHARE_OF_NEW_TOKENS = 0.03
_CHANCE_OF_AN_EARLY_END = 0.5  # Short texts are often hard, and the samples may all be long.
_FEWEST_IDS = 9  # Fewer integers may be a shape.
_SHORTEST_SIGNAL = 32  # A shorter axis may hold unlike things, such as heads or cameras.
Feeds = Mapping[str, np.ndarray]


class Variations:
    """No value leaves the samples' range, or moves to a place that has weights of its own."""

    def __init__(self, graph: Graph, rng: np.random.Generator) -> None:
        self._slots, self._rng = interface_of(graph).inputs, rng
        self._convolved = {name for name in graph.inputs if _is_convolved(graph, name)}

    def of(self, feeds: Feeds, donor: Feeds) -> Feeds | None:
        """None if no input holds tokens or a signal."""
        donor = {n: donor[n] if donor[n].shape == own.shape else own for n, own in feeds.items()}
        changed: dict[str, np.ndarray] = {}
        for slot in self._slots:
            name, value = slot.name, feeds[slot.name]
            if slot.indexes and _holds_tokens(donor[name]):
                if self._rng.random() < _CHANCE_OF_AN_EARLY_END:
                    changed |= self._ended_early(name, feeds, donor)
                else:
                    changed[name] = self._spliced(value, donor[name], -1)
                changed[name] = self._with_other_tokens(changed[name], donor[name])
            elif is_float(value.dtype) and not slot.mask and holds_measurements(value):
                if (axis := self._signal_axis(name, value)) is not None:
                    changed[name] = self._spliced(value, donor[name], axis)
        return {**feeds, **changed} if changed else None

    def _with_other_tokens(self, value: np.ndarray, donor: np.ndarray) -> np.ndarray:
        """A vocabulary lists its common tokens first, so low ids are drawn far more often."""
        least, most = int(donor.min()), int(donor.max())
        others = least + ((most - least + 1) ** self._rng.random(value.shape)).astype(np.int64)
        swapped = self._rng.random(value.shape) < max(_SHARE_OF_NEW_TOKENS, 1 / value.size)
        return np.where(swapped, others.astype(value.dtype), value)

    def _signal_axis(self, name: str, value: np.ndarray) -> int | None:
        """The longest of time, space or rows. Channels and features each have their own scale."""
        axes = range(value.ndim - 1)
        if name in self._convolved and value.ndim:
            axes = range(min(2, value.ndim - 1), value.ndim)
        long = [axis for axis in axes if value.shape[axis] >= _SHORTEST_SIGNAL]
        return max(reversed(long), key=value.shape.__getitem__, default=None)

    def _spliced(self, value: np.ndarray, donor: np.ndarray, axis: int) -> np.ndarray:
        """A piece of the axis comes from any place in the donor."""
        size = value.shape[axis]
        starts = self._rng.integers(size, size=2)
        piece = np.arange(self._piece_of(size))
        here, there = ((start + piece) % size for start in starts)
        spliced = value.copy()
        np.moveaxis(spliced, axis, 0)[here] = np.moveaxis(donor, axis, 0)[there]
        return spliced

    def _ended_early(self, tokens: str, feeds: Feeds, donor: Feeds) -> Feeds:
        """The donor's last token, which is often padding, fills the end. Masks go along with it."""
        shape = feeds[tokens].shape
        masks = [slot.name for slot in self._slots if slot.mask and feeds[slot.name].shape == shape]
        is_left = np.arange(shape[-1]) < max(shape[-1] - self._piece_of(shape[-1]), 1)
        return {n: np.where(is_left, feeds[n], donor[n][..., -1:]) for n in (tokens, *masks)}

    def _piece_of(self, size: int) -> int:
        return math.ceil(size * _SHORTEST_PIECE ** self._rng.random())


def _is_convolved(graph: Graph, name: str) -> bool:
    """Whether the first products that an input reaches are all convolutions."""

    def onwards(index: int) -> list[int]:
        is_end = graph.nodes[index].op_type in PRODUCTS or index in graph.derived
        return [] if is_end else graph.readers(index)

    reached = spread(graph.consumers.get(name, ()), onwards) - graph.derived
    return {PRODUCTS.get(graph.nodes[index].op_type) for index in reached} - {None} == {"Conv"}


def _holds_tokens(value: np.ndarray) -> bool:
    """Positions count up, and segment ids take few values."""
    if value.dtype.kind not in "iu" or value.size < _FEWEST_IDS:
        return False
    return len(np.unique(value)) > 2 and not np.isin(np.diff(value), (0, 1)).all()
