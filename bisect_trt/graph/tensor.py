"""Arithmetic on tensors that adds nodes to a site, or else works the answer out at once.

Sizes are scalar tensors, whose values are known where the model's shapes are fixed. So one formula
gives a constant table for a fixed shape, and the nodes that compute it for a dynamic one.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import TensorProto, numpy_helper

from bisect_trt.graph.site import NotApplicableError, Site, require
from bisect_trt.graph.types import LOW_FLOATS, numpy_type, onnx_type

BOOL, FLOAT, INT32, INT64 = (
    TensorProto.BOOL,
    TensorProto.FLOAT,
    TensorProto.INT32,
    TensorProto.INT64,
)
BYTES = (TensorProto.INT8, TensorProto.UINT8)
Operand: TypeAlias = "Tensor | float | Sequence[float] | np.ndarray"
Size: TypeAlias = "Tensor | int"

_LARGEST_TABLE = 1 << 16  # Elements. A larger one is left to the engine, to keep the file small.
_FIRST_OPSET = 11  # It brought Range, Round, negative axes and Equal on floats.
_END = 2**31 - 1  # Past the end of any axis, even where TensorRT 8 takes INT64 as INT32.


def _divide(a: np.ndarray, b: np.ndarray) -> np.ndarray:
    return (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b


_POINTWISE: dict[str, Callable[..., Any]] = {
    **{"Add": np.add, "Sub": np.subtract, "Mul": np.multiply, "Div": _divide, "Abs": np.abs},
    **{"Less": np.less, "Equal": np.equal, "Where": np.where, "Floor": np.floor, "Ceil": np.ceil},
    **{"And": np.logical_and, "Or": np.logical_or, "Not": np.logical_not},
}
_REDUCTIONS: dict[str, Callable[..., Any]] = {"Sum": np.sum, "Max": np.max, "Min": np.min}


@dataclass(frozen=True, eq=False)
class Tensor:
    """A tensor of the model, a new one, or a value that becomes a Constant when a node reads it."""

    site: Site
    element: int
    given_name: str = ""
    value: np.ndarray | None = None
    like: str = ""  # A tensor of the model that has the same shape.

    @property
    def name(self) -> str:
        if self.given_name:
            return self.given_name
        return self.site.op("Constant", value=numpy_helper.from_array(self.known))

    @property
    def known(self) -> np.ndarray:
        """The value. Without one the rewrite is declined."""
        if self.value is None:
            raise NotApplicableError
        return self.value

    def __int__(self) -> int:
        require(self.known.size == 1)
        return int(self.known.item())

    @property
    def rank(self) -> int:
        return self.site.rank(self.like) if self.value is None else self.value.ndim

    @property
    def sizes(self) -> list[Tensor]:
        return [self.size(axis) for axis in range(self.rank)]

    def size(self, axis: int) -> Tensor:
        size: int | str = "?"
        if self.value is not None or self.like:
            require(-self.rank <= axis < self.rank)
            size = (self.site.dimensions(self.like) if self.value is None else self.value.shape)[
                axis
            ]
        if isinstance(size, int):
            return constant(self.site, size)
        return self.op("Shape", element=INT64).gather(axis)

    def op(self, op_type: str, *others: Operand, element: int = 0, **attributes: Any) -> Tensor:
        """Plain numbers among `others` take this tensor's type."""
        return _apply(
            op_type, [self, *map(self.alike, others)], element or self.element, attributes
        )

    def alike(self, other: Operand) -> Tensor:
        return other if isinstance(other, Tensor) else constant(self.site, other, self.element)

    def __add__(self, other: Operand) -> Tensor:
        return self if _is(other, 0) else self.op("Add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self if _is(other, 0) else self.op("Sub", other)

    def __mul__(self, other: Operand) -> Tensor:
        return self if _is(other, 1) else self.op("Mul", other)

    def __truediv__(self, other: Operand) -> Tensor:
        return self if _is(other, 1) else self.op("Div", other)

    def __floordiv__(self, other: Operand) -> Tensor:
        """For integers, and like ONNX's Div it rounds towards zero."""
        return self / other

    def __mod__(self, other: Operand) -> Tensor:
        return self - self // other * other

    def __rsub__(self, other: Operand) -> Tensor:
        return self.alike(other) - self

    def __matmul__(self, other: Tensor) -> Tensor:
        return self.op("MatMul", other)

    def __lt__(self, other: Operand) -> Tensor:
        return self.op("Less", other, element=BOOL)

    def __gt__(self, other: Operand) -> Tensor:
        return self.alike(other) < self

    def equals(self, other: Operand) -> Tensor:
        return self.op("Equal", other, element=BOOL)

    def __and__(self, other: Tensor) -> Tensor:
        return self.op("And", other)

    def __or__(self, other: Tensor) -> Tensor:
        return self.op("Or", other)

    def __invert__(self) -> Tensor:
        return self.op("Not")

    def where(self, condition: Tensor, otherwise: Operand) -> Tensor:
        if condition.value is not None and condition.value.all() and not condition.value.ndim:
            return self
        return _apply("Where", [condition, self, self.alike(otherwise)], self.element, {})

    def weighted(self, weights: Tensor) -> Tensor:
        """A product in which a weight of zero leaves nothing, even of an infinite value."""
        if weights.value is not None and weights.value.all():
            return self * weights
        return (self * weights).where(~weights.equals(0), 0)

    def at_least(self, low: Operand) -> Tensor:
        return self.alike(low).where(self < low, self)

    def at_most(self, high: Operand) -> Tensor:
        return self.alike(high).where(self > high, self)

    def cast(self, element: int) -> Tensor:
        if element == self.element:
            return self
        if self._is_small():
            return constant(self.site, self.known, element)
        if self.element == TensorProto.INT8 and self.value is not None:
            # TensorRT lets nothing but a DequantizeLinear read an INT8 weight.
            shifted = constant(self.site, self.value.view(np.uint8) ^ 128, TensorProto.UINT8)
            return dataclasses.replace(shifted.cast(element) - 128, like=self.like)
        return dataclasses.replace(self.op("Cast", element=element, to=element), like=self.like)

    def widened(self) -> Tensor:
        """In FP32, from a type whose every value that can hold."""
        require(self.element in (FLOAT, *LOW_FLOATS, *BYTES))
        return self.cast(FLOAT)

    def reshape(self, *sizes: Size) -> Tensor:
        """As in ONNX, 0 keeps the size of that axis and -1 takes the rest."""
        shape = vector(self.site, sizes)
        if self._is_small() and shape.value is not None and shape.value.all():
            require(_fits(self.known.size, shape.value.tolist()))
            return constant(self.site, self.known.reshape(shape.value), self.element)
        return self.op("Reshape", shape)

    def reshape_like(self, other: Tensor) -> Tensor:
        return self.op("Reshape", other.op("Shape", element=INT64))

    def unsqueeze(self, *axes: int) -> Tensor:
        if not axes:
            return self
        if self._is_small():
            return constant(self.site, np.expand_dims(self.known, axes), self.element)
        return Tensor(self.site, self.element, self.site.along("Unsqueeze", self.name, axes))

    def squeeze(self, axis: int) -> Tensor:
        return Tensor(self.site, self.element, self.site.along("Squeeze", self.name, [axis]))

    def on_axis(self, later: int) -> Tensor:
        """With `later` more axes of size one at the end, to broadcast along an earlier axis."""
        return self.unsqueeze(*range(-later, 0))

    def transpose(self, *order: int) -> Tensor:
        return self if list(order) == sorted(order) else self.op("Transpose", perm=order)

    def gather(self, places: Size | Sequence[int] | np.ndarray, axis: int = 0) -> Tensor:
        index = places if isinstance(places, Tensor) else constant(self.site, places)
        if self._is_small() and self.known.ndim == 1 and index.value is not None:
            require(np.all((-self.known.size <= index.value) & (index.value < self.known.size)))
            return constant(self.site, self.known[index.value], self.element)
        return self.op("Gather", index, axis=axis)

    def slice(self, axis: int, start: Size, end: Size = _END, step: int = 1) -> Tensor:
        return self.op("Slice", *(vector(self.site, [part]) for part in (start, end, axis, step)))

    def reversed(self, axis: int) -> Tensor:
        return self.slice(axis, -1, -_END, -1)

    def reduce(self, how: str, *axes: int, keep: bool = False) -> Tensor:
        if self._is_small() and self.known.size and how in _REDUCTIONS:
            value = _REDUCTIONS[how](self.known, axes, keepdims=keep)
            return constant(self.site, value, self.element)
        name = self.site.along(f"Reduce{how}", self.name, axes, keepdims=int(keep))
        return Tensor(self.site, self.element, name)

    def _is_small(self) -> bool:
        return self.value is not None and self.value.size <= _LARGEST_TABLE


def tensor(site: Site, name: str) -> Tensor:
    require(name and site.opset >= _FIRST_OPSET)
    value = site.constant(name)
    element = site.element_type(name) if value is None else onnx_type(value.dtype)
    return Tensor(site, element, name, value, like=name)


def operand(site: Site, position: int) -> Tensor:
    return tensor(site, site.optional_input(position))


def optional(site: Site, position: int) -> Tensor | None:
    return operand(site, position) if site.optional_input(position) else None


def constant(site: Site, value: Any, element: int = INT64) -> Tensor:
    with np.errstate(all="ignore"):
        return Tensor(site, element, value=np.asarray(value).astype(numpy_type(element)))


def vector(site: Site, sizes: Sequence[Size]) -> Tensor:
    parts = [size if isinstance(size, Tensor) else constant(site, size) for size in sizes]
    if all(part.value is not None for part in parts):
        return constant(site, [int(part) for part in parts])
    return concat([part.reshape(1) for part in parts], 0)


def concat(parts: Sequence[Tensor], axis: int) -> Tensor:
    return parts[0].op("Concat", *parts[1:], axis=axis) if parts[1:] else parts[0]


def count_to(site: Site, size: Size) -> Tensor:
    """0, 1 and so on, up to `size` and without it."""
    limit = size if isinstance(size, Tensor) else constant(site, size)
    if limit.value is not None and int(limit) <= _LARGEST_TABLE:
        return constant(site, np.arange(int(limit)))
    return constant(site, 0).op("Range", limit, 1)


def filled(like: Tensor, value: float, *sizes: Size) -> Tensor:
    return like.alike(value).op("Expand", vector(like.site, sizes))


def product(site: Site, sizes: Sequence[Size]) -> Tensor:
    return functools.reduce(Tensor.__mul__, sizes, constant(site, 1))


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias.cast(x.element)


def _apply(op_type: str, inputs: list[Tensor], element: int, attributes: dict[str, Any]) -> Tensor:
    site = inputs[0].site
    values = [each.value for each in inputs if each.value is not None]
    if op_type in _POINTWISE and len(values) == len(inputs):
        try:
            size = math.prod(np.broadcast_shapes(*(value.shape for value in values)))
        except ValueError:
            raise NotApplicableError from None
        if size <= _LARGEST_TABLE:
            with np.errstate(all="ignore"):
                return constant(site, _POINTWISE[op_type](*values), element)
    return Tensor(site, element, site.op(op_type, *(each.name for each in inputs), **attributes))


def _is(other: Operand, number: int) -> bool:
    if isinstance(other, Tensor):
        return other.value is not None and not other.value.ndim and bool(other.value == number)
    return isinstance(other, int | float) and other == number


def _fits(count: int, sizes: list[int]) -> bool:
    return count % math.prod(sizes) == 0 if -1 in sizes else count == math.prod(sizes)
