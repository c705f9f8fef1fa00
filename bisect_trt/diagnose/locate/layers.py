"""Compares engines of one model layer by layer."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from bisect_trt.core.experiment import Layer

Layers = Sequence[Layer]


@dataclass(frozen=True)
class LayerDifference:
    """What two engines made of the same nodes. One that grouped them otherwise has no layer."""

    one: tuple[Layer, ...]
    other: tuple[Layer, ...]


def differences(one: Layers, other: Layers) -> Iterator[LayerDifference]:
    """By their nodes, tactics and formats, as far as both engines tell these."""
    by_nodes, by_tactic = (
        all(any(getattr(layer, told) for layer in layers) for layers in (one, other))
        for told in ("nodes", "tactic")
    )
    first, second = _grouped(one, by_nodes=by_nodes), _grouped(other, by_nodes=by_nodes)
    for key in dict.fromkeys([*first, *second]):
        pair = tuple(first[key]), tuple(second[key])
        picks = [[_pick(layer) for layer in group] for group in pair]
        if not all(pair) or (by_tactic and picks[0] != picks[1]):
            yield LayerDifference(*pair)


def counterparts(layer: Layer, layers: Layers) -> list[Layer]:
    """The layers that do any of its work."""
    return [
        other
        for other in layers
        if _key(other) == _key(layer) or not set(other.nodes).isdisjoint(layer.nodes)
    ]


def picks_of(layers: Layers) -> set[object]:
    return {pick_of(layer) for layer in layers}


def pick_of(layer: Layer) -> object:
    """Equal where two builds made the same choice for the same nodes."""
    return _key(layer), _pick(layer)


def _grouped(layers: Layers, *, by_nodes: bool) -> dict[object, list[Layer]]:
    groups = defaultdict(list)
    for layer in layers:
        groups[_key(layer) if by_nodes else layer.name].append(layer)
    return groups


def _key(layer: Layer) -> object:
    return frozenset(layer.nodes) or layer.name


def _pick(layer: Layer) -> tuple[str, str]:
    return layer.tactic, layer.formats
