"""Fits a stored tensor to the model. A harmless change is noted; any other is refused."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from bisect_trt.core.experiment import Shape
from bisect_trt.errors import InputError
from bisect_trt.inputs.files import Stored

_FLOATS_BY_WIDTH = {8: "float64", 4: "float32", 2: "float16 or bfloat16", 1: "uint8 or int8"}
_INTEGERS_BY_WIDTH = {8: "int64", 4: "int32", 2: "int16", 1: "uint8, int8 or bool"}


@dataclass(frozen=True)
class Slot:
    """An input or output of the model."""

    name: str
    dtype: np.dtype
    dims: tuple[int | str, ...] | None  # A free dimension is its name. None if the rank is unknown.
    # For random data: the size of the table that it indexes, and whether it is a mask.
    indexes: int | None = None
    mask: bool = False
    readers: frozenset[tuple[str, int]] = frozenset()  # Each by operator and operand.

    def accepts(self, shape: Shape) -> bool:
        return self.dims is None or (
            len(shape) == len(self.dims)
            and all(isinstance(d, str) or d == s for d, s in zip(self.dims, shape, strict=True))
        )


@dataclass(frozen=True)
class Hint:
    """The shape to give an input's raw bytes."""

    shape: Shape
    binding: bool  # It is from --shapes. A profile's optimum is only the likeliest shape.


def show_shape(dims: tuple[int | str, ...] | None) -> str:
    if dims is None:
        return "any shape"
    has_words = any(isinstance(size, str) and len(size) > 1 for size in dims)
    return (" x " if has_words else "x").join(map(str, dims)) or "a scalar"


def conform(stored: Stored, slot: Slot, notes: list[str], hint: Hint | None = None) -> np.ndarray:
    array = _from_bytes(stored, slot, notes, hint) if stored.raw else stored.array
    array = _conform_shape(array, stored, slot, notes)
    if hint and hint.binding and array.shape != hint.shape:
        notes.append(f"'{slot.name}' keeps the shape that it was saved in, not that of --shapes.")
    return np.asarray(_conform_type(array, stored, slot, notes), order="C")


def _from_bytes(stored: Stored, slot: Slot, notes: list[str], hint: Hint | None) -> np.ndarray:
    size, width = stored.array.size, slot.dtype.itemsize
    if hint and size == math.prod(hint.shape) * width:
        return stored.array.view(slot.dtype).reshape(hint.shape)
    # Bytes that fill a profile's shape in another type are as likely that as another batch.
    if hint and (hint.binding or _types_that_fill(size, hint.shape, slot)):
        raise _does_not_fill(stored, slot, hint.shape)

    dims = slot.dims or ()
    fixed = tuple(dim for dim in dims if isinstance(dim, int))
    free = len(dims) - len(fixed)
    if free > 1 or slot.dims is None:
        raise InputError(
            f"{stored.path} is raw bytes, and '{slot.name}' ({show_shape(slot.dims)}) could take "
            "them in several shapes.",
            f"Give the shape with --shapes {slot.name}:1x...",
        )
    row_bytes = math.prod(fixed) * width
    count, spare = divmod(size, row_bytes) if row_bytes else (0, size)
    if spare or (count != 1 and not free):
        raise _does_not_fill(
            stored, slot, tuple(dim if isinstance(dim, int) else 1 for dim in dims)
        )
    if free:
        notes.append(f"Raw bytes were read as {slot.dtype}, which gave '{slot.name}' its shape.")
    shape = tuple(dim if isinstance(dim, int) else count for dim in dims)
    return stored.array.view(slot.dtype).reshape(shape)


def _types_that_fill(size: int, shape: Shape, slot: Slot) -> str:
    table = _FLOATS_BY_WIDTH if "float" in slot.dtype.name else _INTEGERS_BY_WIDTH
    return next((name for width, name in table.items() if math.prod(shape) * width == size), "")


def _does_not_fill(stored: Stored, slot: Slot, shape: Shape) -> InputError:
    size, needed = stored.array.size, math.prod(shape) * slot.dtype.itemsize
    problem = (
        f"{stored.path} has {size:,} bytes, but '{slot.name}' takes {needed:,} as "
        f"{show_shape(shape)} of {slot.dtype}."
    )
    advice = "Check the type that it was written in"
    if fitting := _types_that_fill(size, shape, slot):
        problem += f" They would fill that shape as {fitting}."
        advice = f"Write them as {slot.dtype}"
    if slot.dims is None or any(isinstance(dim, str) for dim in slot.dims):
        advice += ", or give their true shape with --shapes"
    return InputError(problem, f"{advice}.")


def _conform_shape(array: np.ndarray, stored: Stored, slot: Slot, notes: list[str]) -> np.ndarray:
    if slot.accepts(array.shape):
        return array
    if slot.accepts((1, *array.shape)):
        notes.append(f"Added a batch axis of 1 to '{slot.name}'.")
        return array[None]
    if array.size == 1 and slot.accepts(()):
        return array.reshape(())
    advice = "Save the tensor that the model is really given."
    if array.ndim > 2 and slot.accepts(np.moveaxis(array, -1, 1).shape):
        advice = "It looks channels-last: transpose it first."
    raise InputError(
        f"The input '{slot.name}' takes {show_shape(slot.dims)}, but {stored.path} holds "
        f"{show_shape(array.shape)}.",
        advice,
    )


def _conform_type(array: np.ndarray, stored: Stored, slot: Slot, notes: list[str]) -> np.ndarray:
    if not array.dtype.isnative:
        array = array.astype(array.dtype.newbyteorder("="))
    if array.dtype == slot.dtype or (slot.dtype.kind == "O" and array.dtype.kind in "OU"):
        return array.astype(slot.dtype, copy=False)
    if array.dtype.name.startswith("void") and not array.dtype.names:
        # How NumPy saves BF16 and FP8.
        if array.dtype.itemsize == slot.dtype.itemsize and slot.dtype.isbuiltin != 1:
            return array.view(slot.dtype)
    refusal = f"The input '{slot.name}' takes {slot.dtype}, but {stored.path} holds {array.dtype}"
    advice = f"Convert it to {slot.dtype} as your application does."
    if (
        array.dtype.kind in "OUSMmc"
        or array.dtype.name.startswith("void")
        or slot.dtype.kind == "O"
    ):
        raise InputError(f"{refusal}.", advice)
    to_float = "float" in slot.dtype.name
    if to_float and array.dtype == np.uint8:
        raise InputError(f"{refusal}, like an image that has not been scaled yet.", advice)

    with np.errstate(all="ignore"):
        converted = array.astype(slot.dtype)
        if to_float and "float" in array.dtype.name:
            kept = np.isfinite(converted) == np.isfinite(array)
        else:
            kept = converted.astype(array.dtype) == array
            kept &= (converted < 0) == (array < 0)
    if not np.all(kept):
        value = array[~kept].flat[0]
        raise InputError(f"{refusal}, with values such as {value} that would be lost.", advice)
    if not stored.untyped:
        notes.append(f"Converted '{slot.name}' from {array.dtype} to {slot.dtype}.")
    return converted
