"""Inputs that hold indices: the tables that they look into, and the places that they write to."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping

import numpy as np
import onnx

from bisect_trt.core.experiment import Shape
from bisect_trt.graph.index import Graph, spread
from bisect_trt.graph.types import dimensions

_MOVES_INDICES = frozenset("Cast Expand Flatten Identity Reshape Slice Squeeze Unsqueeze".split())
_SCATTERS = frozenset({"Scatter", "ScatterElements", "ScatterND"})


def table_size(graph: Graph, name: str) -> int | None:
    """Of the smallest table that this input looks rows up in."""
    sizes = []
    for node in _indexed_by(graph, name):
        if node.op_type == "Gather":
            dims = _data_dims(graph, node)[_axis(node) :][:1]
            sizes += [size for size in dims if isinstance(size, int)]
    return min(sizes, default=None)


def is_plain_scatter(node: onnx.NodeProto) -> bool:
    """With no reduction, ONNX does not say which of two updates to one place wins."""
    reduction = next((a.s for a in node.attribute if a.name == "reduction"), b"none")
    return node.op_type in _SCATTERS and reduction == b"none"


def has_repeats(scatter: onnx.NodeProto, indices: np.ndarray, data: Shape) -> bool:
    if not indices.size or not indices.ndim:
        return False
    if scatter.op_type == "ScatterND":
        places = indices.reshape(-1, indices.shape[-1]) % np.maximum(data[: indices.shape[-1]], 1)
        return len(np.unique(places, axis=0)) < len(places)
    axis = _axis(scatter)
    ordered = np.sort(indices % max(data[axis], 1), axis)
    return not np.diff(ordered, axis=axis).all()


def without_repeats(graph: Graph, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """Inputs that a scatter takes for indices get free places for those that come again."""
    mended = dict(feeds)
    for name, value in feeds.items():
        if value.dtype.kind not in "iu" or value.size < 2:
            continue
        for scatter in filter(is_plain_scatter, _indexed_by(graph, name)):
            mended[name] = _spread_out(graph, scatter, name, mended[name])
    return mended


def _spread_out(graph: Graph, scatter: onnx.NodeProto, name: str, value: np.ndarray) -> np.ndarray:
    dims, direct = _data_dims(graph, scatter), scatter.input[1] == name
    if scatter.op_type == "ScatterND":
        depth = value.shape[-1] if direct else 1
        places = _distinct(value.reshape(-1, depth), dims[:depth])
        return places.reshape(value.shape)
    size = dims[_axis(scatter) :][:1]
    axis = _axis(scatter) if direct else -1
    return np.apply_along_axis(lambda line: _distinct(line[:, None], size)[:, 0], axis, value)


def _distinct(places: np.ndarray, dims: tuple[int | str, ...]) -> np.ndarray:
    """A row is one place. A size that the model leaves free is taken to hold them all."""
    if len(dims) != places.shape[1]:
        dims = ("?",) * places.shape[1]
    known = [size if isinstance(size, int) else 0 for size in dims]
    sizes = [size or int(top) + 1 for size, top in zip(known, places.max(0), strict=True)]
    if len(sizes) == 1 and not known[0]:
        sizes = [max(sizes[0], len(places))]
    if min(sizes) < 1 or math.prod(sizes) < len(places):
        return places
    flat = np.ravel_multi_index(tuple(places.T), sizes, mode="wrap")
    again = np.ones(len(flat), bool)
    again[np.unique(flat, return_index=True)[1]] = False
    free = np.setdiff1d(np.arange(len(flat)), flat)[: again.sum()]
    spread_out = places.copy()
    spread_out[again] = np.stack(np.unravel_index(free, sizes), 1)
    return spread_out


def _indexed_by(graph: Graph, name: str) -> Iterator[onnx.NodeProto]:
    """The nodes whose second operand is this input, as it is or in another shape or type."""

    def movers(tensors: tuple[str, ...]) -> list[int]:
        readers = (reader for tensor in tensors for reader in graph.consumers.get(tensor, ()))
        return [reader for reader in readers if graph.nodes[reader].op_type in _MOVES_INDICES]

    moved = spread(movers((name,)), lambda index: movers(graph.writes[index]))
    for tensor in (name, *graph.written_by(moved)):
        for reader in graph.consumers.get(tensor, ()):
            if graph.nodes[reader].input[1:2] == [tensor]:
                yield graph.nodes[reader]


def _data_dims(graph: Graph, node: onnx.NodeProto) -> tuple[int | str, ...]:
    return dimensions(graph.types.get(node.input[0], onnx.TypeProto())) or ()


def _axis(node: onnx.NodeProto) -> int:
    return next((a.i for a in node.attribute if a.name == "axis"), 0)
