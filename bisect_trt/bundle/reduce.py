"""Shrinks a reproducer's shapes and weights as far as the same failure survives.

Sizes that must match are nearly always equal, so every axis and integer constant of one size
shrinks together. The reference rejects the attempts that leave the model invalid.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from onnx import numpy_helper

from bisect_trt.bundle.reproducer import Gate, Reproducer
from bisect_trt.core.experiment import Span
from bisect_trt.graph.annotations import annotated
from bisect_trt.graph.weights import all_tensors
from bisect_trt.numerics.compare import State
from bisect_trt.numerics.rounding import convert, is_float
from bisect_trt.trial import Observation

_SMALL_ENOUGH_BYTES = 2048
_SIZE_ATTRIBUTES = ("group", "num_groups", "hidden_size")


def reduce(reproducer: Reproducer, gate: Gate) -> Reproducer:
    observed = gate(reproducer)
    tried: set[int] = set()
    while observed is not None and _bytes(reproducer) > _SMALL_ENOUGH_BYTES:
        size = max(_sizes(reproducer) - tried, default=1)
        if size == 1:
            break
        tried.add(size)
        for smaller in _attempts(reproducer, observed, size):
            if (still := gate(smaller)) is not None:
                reproducer, observed = smaller, still
                break
    return reproducer


def _attempts(reproducer: Reproducer, observed: Observation, size: int) -> Iterator[Reproducer]:
    """Smallest first, each cropped round the places where the fault may live."""
    centres = dict.fromkeys([*_places(reproducer, observed, size), 0])
    # One and two are special to engines, and an odd size may be what the fault needs.
    for smaller in dict.fromkeys((1, 2, 4, 7, 8, 16, 32, 64, 256, size // 4, size // 2)):
        if 0 < smaller < size:
            for start in dict.fromkeys(min(centre, size - smaller) for centre in centres):
                yield _cropped(reproducer, size, start, smaller)


def _places(reproducer: Reproducer, observed: Observation, size: int) -> Iterator[int]:
    """Where, along axes of this size, the first wrong element and the largest input lie."""
    maps = [
        w.mask for w in observed.symptom.wrong.values() if w.comparison.state is not State.SHAPE
    ]
    if maps:
        maps += [
            np.abs(convert(v, np.float32)) for v in reproducer.feeds.values() if is_float(v.dtype)
        ]
    for values in (values for values in maps[:3] if values.size):
        index = np.unravel_index(values.argmax(), values.shape)
        yield from (int(i) for i, length in zip(index, values.shape, strict=True) if length == size)


def _cropped(reproducer: Reproducer, size: int, start: int, smaller: int) -> Reproducer:
    def crop(array: np.ndarray) -> np.ndarray:
        window = tuple(
            slice(start, start + smaller) if n == size else slice(None) for n in array.shape
        )
        return np.array(array[window])

    def shrunk(shape: tuple[int, ...]) -> tuple[int, ...]:
        return tuple(smaller if length == size else length for length in shape)

    model = reproducer.copy()
    for tensor in all_tensors(model.graph):
        array = numpy_helper.to_array(tensor)
        is_shape = array.dtype.kind == "i" and array.ndim < 2 and array.size <= 8
        # A small integer is more likely an axis or a step than a size.
        if is_shape and size > 4:
            array = np.where(array == size, smaller, array).astype(array.dtype)
        tensor.CopyFrom(numpy_helper.from_array(array if is_shape else crop(array), tensor.name))
    for attribute in (a for node in model.graph.node for a in node.attribute):
        if attribute.name in _SIZE_ATTRIBUTES and attribute.i == size:
            attribute.i = smaller
        elif attribute.name == "kernel_shape":
            attribute.ints[:] = shrunk(tuple(attribute.ints))
    typed = (*model.graph.input, *annotated(model.graph))
    for dim in (dim for value in typed for dim in value.type.tensor_type.shape.dim):
        if dim.dim_value == size:
            dim.dim_value = smaller
    profiles = tuple(
        {
            name: Span((shrunk(low), shrunk(best), shrunk(high)), span.values)
            for name, span in profile.items()
            for low, best, high in [span.shapes]
        }
        for profile in reproducer.profiles
    )
    feeds = {name: crop(value) for name, value in reproducer.feeds.items()}
    return replace(reproducer, model=model, feeds=feeds, profiles=profiles)


def _sizes(reproducer: Reproducer) -> set[int]:
    """Every size but those at which a profile's range ends or lies: the fault may need them."""
    sizes = {n for value in reproducer.feeds.values() for n in value.shape}
    sizes.update(n for tensor in all_tensors(reproducer.model.graph) for n in tensor.dims)
    for profile in reproducer.profiles:
        for name, span in profile.items():
            for column in zip(*span.shapes, reproducer.feeds[name].shape, strict=True):
                if len(set(column)) > 1:
                    sizes -= set(column)
    return sizes - {0}


def _bytes(reproducer: Reproducer) -> int:
    return reproducer.model.ByteSize() + sum(value.nbytes for value in reproducer.feeds.values())
