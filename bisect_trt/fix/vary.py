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
_SHORTEST_TEXT = 3  # One token between a tokenizer's two.
_FEWEST_IDS = 9  # Fewer integers may be a shape.
_SHORTEST_SIGNAL = 32  # A shorter axis may hold unlike things, such as heads or cameras.
Feeds = Mapping[str, np.ndarray]


class Variations:
    """No value leaves the samples' range, or moves to a place that has weights of its own."""

    def __init__(self, graph: Graph, rng: np.random.Generator) -> None:
        self._slots, self._rng = interface_of(graph).inputs, rng
        self._convolved = {name for name in graph.inputs if _is_convolved(graph, name)}

    def of(self, feeds: Feeds, donor: Feeds) -> Feeds | None:
        """`donor` is a sample. None if no input holds tokens or a signal."""
        changed: dict[str, np.ndarray] = {}
        for slot in self._slots:
            name, value = slot.name, feeds[slot.name]
            if slot.indexes and value.size and _holds_tokens(donor[name]):
                changed |= self._other_text(name, {**feeds, **changed}, donor)
            elif is_float(value.dtype) and not slot.mask and holds_measurements(value):
                if (axis := self._signal_axis(name, value)) is not None:
                    other = donor[name] if donor[name].shape == value.shape else value
                    changed[name] = self._spliced(value, other, axis)
        return {**feeds, **changed} if changed else None

    def _other_text(self, name: str, feeds: Feeds, donor: Feeds) -> Feeds:
        """Only ids with a mask are cut short, since others may be no text, like a graph's edges."""
        ids, changed = feeds[name].copy(), {}
        mask = self._mask_of(name, feeds, donor)
        is_padded_right = mask and (feeds[mask][..., 0] == 1).all()
        if mask and is_padded_right and self._rng.random() < _CHANCE_OF_AN_EARLY_END:
            length = max(ids.shape[-1] - self._piece_of(ids.shape[-1]), _SHORTEST_TEXT)
            ids, changed[mask] = _cut_short(ids, feeds[mask], length, donor[name].flat[-1])
            places = _inner_tokens(changed[mask])
        else:
            places, pool = np.ones(ids.shape, bool), donor[name].reshape(-1)
            if mask:
                places, pool = _inner_tokens(feeds[mask]), donor[name][_inner_tokens(donor[mask])]
            if places.any():
                ids[places] = self._spliced(ids[places], pool, 0)
        ids[places] = self._with_new_tokens(ids, donor[name])[places]
        return {name: ids, **changed}

    def _mask_of(self, tokens: str, feeds: Feeds, donor: Feeds) -> str | None:
        """The input that has a one for each of these tokens but the padding."""
        for slot in self._slots:
            fits = all(each[slot.name].shape == each[tokens].shape for each in (feeds, donor))
            if slot.mask and fits:
                if len(np.unique(donor[tokens][_inner_tokens(donor[slot.name])])) > 1:
                    return slot.name
        return None

    def _with_new_tokens(self, value: np.ndarray, donor: np.ndarray) -> np.ndarray:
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
        piece = np.arange(self._piece_of(value.shape[axis]))
        sizes = (value.shape[axis], donor.shape[axis])
        here, there = ((self._rng.integers(size) + piece) % size for size in sizes)
        spliced = value.copy()
        np.moveaxis(spliced, axis, 0)[here] = np.moveaxis(donor, axis, 0)[there]
        return spliced

    def _piece_of(self, size: int) -> int:
        return math.ceil(size * _SHORTEST_PIECE ** self._rng.random())


def _inner_tokens(mask: np.ndarray) -> np.ndarray:
    """Without the padding, and without each text's first and last, which a tokenizer adds."""
    shown = mask == 1
    count = np.cumsum(shown, axis=-1)
    return shown & (count > 1) & (count < count[..., -1:])


def _cut_short(
    ids: np.ndarray, mask: np.ndarray, length: int, padding: np.generic
) -> tuple[np.ndarray, np.ndarray]:
    """Gives the ids and their mask. Each text keeps its last token."""
    lengths, places = np.sum(mask == 1, axis=-1, keepdims=True), np.arange(ids.shape[-1])
    last = np.take_along_axis(ids, lengths - 1, axis=-1)
    ending = np.where(places == length - 1, last, padding)
    is_changed = (lengths > length) & (places >= length - 1)
    return np.where(is_changed, ending, ids), mask * (places < length)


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
