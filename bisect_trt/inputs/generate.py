"""Makes inputs: seeded random ones, and a given sample stretched to other shapes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from bisect_trt.core.experiment import Shape
from bisect_trt.errors import InputError
from bisect_trt.inputs.conform import Slot, show_shape
from bisect_trt.numerics.rounding import is_float
from bisect_trt.system.limits import check_tensor_size

_FREE_SIZE = 32
_FEW_VALUES = 8  # An input with no more values than this may hold sizes,
_A_SIZE = 8  # and this is a size that most models can take.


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


def other_random_values(feeds: Mapping[str, np.ndarray]) -> Iterator[dict[str, np.ndarray]]:
    """For a model that normal values do not suit: a root, a log or a size needs other ranges."""
    floats = [name for name, value in feeds.items() if is_float(value.dtype)]
    few = [n for n, v in feeds.items() if v.size <= _FEW_VALUES and v.dtype.kind not in "bO"]
    unit = {name: 0.5 + 0.45 * np.tanh(feeds[name].astype(np.float32)) for name in floats}
    above_one = {name: 1 + value for name, value in unit.items()}
    sizes = {name: np.full(feeds[name].shape, _A_SIZE) for name in few}
    for changes in (unit, {**unit, **sizes}, above_one):
        if changes:
            typed = {name: np.asarray(v).astype(feeds[name].dtype) for name, v in changes.items()}
            yield {**feeds, **typed}


def stretch(sample: np.ndarray, shape: Shape) -> np.ndarray:
    """Repeats or crops each axis."""
    check_tensor_size("An input at this profile", math.prod(shape) * sample.itemsize)
    if not sample.size:  # An empty cache has nothing to repeat, and zeros would hide a fault.
        if "float" not in sample.dtype.name:
            return np.zeros(shape, sample.dtype)
        return np.random.default_rng(0).standard_normal(shape, np.float32).astype(sample.dtype)
    filled = sample.copy()
    for axis, size in enumerate(shape):
        filled = filled.take(np.arange(size) % filled.shape[axis], axis)
    return filled


def with_distinct_rows(filled: np.ndarray, given: Shape, slot: Slot) -> np.ndarray:
    """`filled` was stretched from the shape `given`. Each added row is made unlike the others."""
    if not (filled.size and math.prod(given)) or filled.dtype.kind in "OU":
        return filled
    varied = filled.copy()
    measured = is_float(filled.dtype) and bool((filled != np.rint(filled)).any())
    for axis in range(filled.ndim):
        if filled.shape[axis] <= given[axis] or not _may_be_batch(slot, axis, given[axis]):
            continue
        rows = np.moveaxis(varied, axis, 0)
        seen = {rows[number].tobytes() for number in range(given[axis])}
        for number in range(given[axis], len(rows)):
            # Rolling keeps token ids and masks valid. Only where it cannot help do values change.
            row = np.roll(rows[number], number, axis=-1) if rows.ndim > 1 else rows[number]
            if measured:
                row = row * (1 - 0.25 * number / len(rows))
            elif row.tobytes() in seen and filled.dtype.kind != "b" and not slot.mask:
                row = _other_whole_numbers(row, number, slot.indexes)
            rows[number] = row
            seen.add(rows[number].tobytes())
    return varied


def with_rows_apart(filled: np.ndarray, given: Shape, slot: Slot) -> np.ndarray:
    """For a float input of nothing but zeros or ones, which no rolling can vary."""
    if not (is_float(filled.dtype) and filled.size) or slot.mask or filled.shape == given:
        return filled
    steps = np.random.default_rng(0).uniform(0.1, 0.4, filled.shape)
    varied = np.where(filled == 0, steps, filled * (1 - steps)).astype(filled.dtype)
    own = tuple(slice(size) for size in given)
    varied[own] = filled[own]
    return varied


def _may_be_batch(slot: Slot, axis: int, given: int) -> bool:
    name = str(slot.dims[axis]).lower() if slot.dims else ""
    return axis == 0 or given == 1 or "batch" in name or name in ("b", "bs", "n")


def _other_whole_numbers(row: np.ndarray, number: int, table: int | None) -> np.ndarray:
    """Ids stay inside their table. Others, such as lengths and timesteps, only get smaller."""
    whole = np.nan_to_num(np.asarray(row), posinf=0, neginf=0) if is_float(row.dtype) else row
    whole = np.asarray(whole).astype(np.int64)
    if table:
        return (whole + number) % table
    return np.where(whole > 1, (whole - 1 - number) % np.maximum(whole, 1) + 1, row)
