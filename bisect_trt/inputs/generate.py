"""Makes inputs: seeded random ones, and a given sample stretched to other shapes."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence

import numpy as np

from bisect_trt.errors import InputError
from bisect_trt.experiment import Shape
from bisect_trt.inputs.conform import Slot, show_shape
from bisect_trt.limits import check_tensor_size

_FREE_SIZE = 32


def random_feeds(
    slots: Sequence[Slot], shapes: Mapping[str, Shape], seed: int = 0
) -> dict[str, np.ndarray]:
    """A free dimension with no shape given is 1 for the batch and 32 elsewhere."""
    rng = np.random.default_rng(seed)
    sizes = {
        dim: size
        for slot in slots
        for dim, size in zip(slot.dims or (), shapes.get(slot.name, ()), strict=False)
        if dim != "?"
    }
    feeds = {}
    for slot in slots:
        if slot.name in shapes:
            shape = shapes[slot.name]
        elif slot.dims is None or slot.dtype.kind == "O":
            raise InputError(
                f"No random value can be made for '{slot.name}' ({show_shape(slot.dims)}, "
                f"{slot.dtype}).",
                f"Give one with --input {slot.name}=FILE.",
            )
        else:
            shape = tuple(
                dim if isinstance(dim, int) else _free_size(dim, axis, sizes)
                for axis, dim in enumerate(slot.dims)
            )
        check_tensor_size(f"The input '{slot.name}'", math.prod(shape) * slot.dtype.itemsize)
        feeds[slot.name] = np.asarray(_random(slot, shape, rng)).astype(slot.dtype)
    return feeds


def _free_size(dim: str, axis: int, sizes: dict[int | str, int]) -> int:
    default = _FREE_SIZE if axis else 1
    if "+" in dim:  # As in `past_sequence_length + 1`.
        terms = [term.strip() for term in dim.split("+")]
        default = sum(int(t) if t.isdecimal() else _free_size(t, axis, sizes) for t in terms)
    return default if dim == "?" else sizes.setdefault(dim, default)


def _random(slot: Slot, shape: Shape, rng: np.random.Generator) -> np.ndarray:
    if slot.indexes:
        return rng.integers(0, slot.indexes, shape)
    if slot.mask or slot.dtype.kind == "b":
        # Padding comes last, as in a real batch, and no row is padding alone.
        mask = np.ones(shape)
        if shape and slot.mask:
            mask[..., shape[-1] - shape[-1] // 4 :] = 0
        return mask if slot.mask or not shape else rng.integers(0, 2, shape)
    if slot.dtype == np.uint8:
        return rng.integers(0, 256, shape)
    if slot.dtype.kind in "iu":
        return np.ones(shape) if len(shape) < 2 else rng.integers(0, 2, shape)
    return rng.standard_normal(shape, np.float32)


def stretch(sample: np.ndarray, shape: Shape, distinct: bool = False) -> np.ndarray:
    """Repeats or crops each axis. `distinct` makes every added row differ from the others."""
    check_tensor_size("An input at this profile", math.prod(shape) * sample.itemsize)
    if not sample.size:  # An empty cache has nothing to repeat, and zeros would hide a fault.
        noise = np.random.default_rng(0).standard_normal(shape, np.float32)
        return (noise * ("float" in sample.dtype.name)).astype(sample.dtype)
    filled = sample.copy()
    for axis, size in enumerate(shape):
        filled = filled.take(np.arange(size) % filled.shape[axis], axis)
    if distinct and sample.ndim > 1:
        # Rolling keeps token ids and masks valid, and scaling parts rows that rolling cannot.
        scalable = "float" in sample.dtype.name and bool((sample != np.rint(sample)).any())
        for row in range(len(sample), shape[0]):
            rolled = np.roll(filled[row], row, axis=-1)
            filled[row] = rolled * (1 - 0.25 * row / shape[0]) if scalable else rolled
    return filled
