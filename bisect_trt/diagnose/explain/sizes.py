"""Tells the shapes of a model's inputs by its own dimension names, as in `past=12, seq=6`."""

from __future__ import annotations

import ast
import operator
import re
from collections.abc import Callable, Mapping

import numpy as np
import onnx

from bisect_trt.core.experiment import Shape
from bisect_trt.diagnose.explain.describe import family
from bisect_trt.graph.types import dimensions
from bisect_trt.inputs.conform import show_shape

Inputs = Mapping[str, onnx.ValueInfoProto]
_LONGEST_NAME = 64  # Longer ones are unreadable, and could be slow to evaluate.
# What exporters write where the user gave no name.
_MADE_UP = re.compile(r"^(\W*\d*|None)$|\b([su]\d+|unk__\d+|DynamicDimension)\b|_dynamic_axes_\d")
_OPERATORS: dict[type, Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def show_feeds(inputs: Inputs, feeds: Mapping[str, np.ndarray]) -> str:
    return show_sizes(inputs, {name: value.shape for name, value in feeds.items()})


def show_sizes(inputs: Inputs, shapes: Mapping[str, Shape]) -> str:
    return ", ".join(sizes(inputs, shapes)) or "its fixed shapes"


def sizes(inputs: Inputs, shapes: Mapping[str, Shape]) -> list[str]:
    """Each named size once, and then the shape of each input that these do not settle."""
    free = {name: _free_axes(inputs, name, shape) for name, shape in shapes.items()}
    seen: dict[str, set[int]] = {}
    for dim, size in (axis for axes in free.values() for axis in axes if axis[0]):
        seen.setdefault(dim, set()).add(size)
    named = {dim: min(found) for dim, found in seen.items() if len(found) == 1}
    plain = {dim: size for dim, size in named.items() if dim.isidentifier()}
    # A sum such as `past + seq` is left out, unless the shapes contradict it.
    implied = {d: v for d in named if d not in plain and (v := _value(d, plain)) is not None}
    known = {**named, **implied}
    spelt = [name for name in shapes if any(known.get(dim) != size for dim, size in free[name])]
    told = [f"{d if d in plain else repr(d)}={n}" for d, n in named.items() if d not in implied]
    return told + _spelt_out({n: shapes[n] for n in (spelt if told or spelt else shapes)}, inputs)


def name_of(inputs: Inputs, name: str, axis: int) -> str:
    """Empty if that dimension has no name that would mean anything to the user."""
    dims = dimensions(inputs[name].type) if name in inputs else None
    dim = dims[axis] if dims and axis < len(dims) else None
    if not isinstance(dim, str) or len(dim) > _LONGEST_NAME or _MADE_UP.search(dim):
        return ""
    return "" if dim == f"{name}_{axis}" else dim  # We gave that name, not the user.


def _free_axes(inputs: Inputs, name: str, shape: Shape) -> list[tuple[str, int]]:
    dims = dimensions(inputs[name].type) if name in inputs else None
    if dims is None or len(dims) != len(shape):
        return [("", len(shape))]
    return [(name_of(inputs, name, a), size) for a, size in enumerate(shape) if dims[a] != size]


def _spelt_out(shapes: Mapping[str, Shape], inputs: Inputs) -> list[str]:
    alike: dict[Shape, list[str]] = {}
    for name, shape in shapes.items():
        alike.setdefault(shape, []).append(name)
    return [
        f"{name}:{show_shape(shape)}"
        for shape, names in alike.items()
        for name in family(names, inputs)
    ]


def _value(expression: str, known: Mapping[str, int]) -> int | None:
    """None unless it is whole-number arithmetic on known names. It is parsed, and never run."""

    def of(node: ast.expr) -> int:
        if isinstance(node, ast.BinOp):
            return _OPERATORS[type(node.op)](of(node.left), of(node.right))
        if isinstance(node, ast.Constant) and isinstance(node.value, int):
            return node.value
        return known[node.id if isinstance(node, ast.Name) else ""]

    if not re.fullmatch(r"([A-Za-z_]\w*\b|\d+\b|[ ()*/+-])+", expression):
        return None
    try:
        return of(ast.parse(expression.strip(), mode="eval").body)
    except (SyntaxError, KeyError, ZeroDivisionError):
        return None
