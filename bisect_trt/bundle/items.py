"""Lists the user's values and texts that remain in a reproducer, and makes a stand-in for each.

Equal small values are one item, so a model's repeated blocks cost no more tries than one block.
"""

from __future__ import annotations

import enum
import functools
import itertools
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np
import onnx
from onnx import AttributeProto, helper, numpy_helper

from bisect_trt.bundle.bare import VALUE_FIELD, drop_unused_opsets
from bisect_trt.bundle.reproducer import Reproducer
from bisect_trt.graph.rename import all_graphs
from bisect_trt.graph.types import schema_of
from bisect_trt.inputs.conform import show_shape
from bisect_trt.numerics.rounding import convert, is_float, largest_magnitude

MOST_SMALL_ELEMENTS = 64
_MOST_SHOWN_ELEMENTS = 8
_LONGEST_SHOWN = 100
_LONGEST_SHAPE = 8
_OUR_DOMAIN = "custom"
_NUMBERS_AND_TEXT = {"f": "f4", "floats": "f4", "i": "i8", "ints": "i8", "s": "O", "strings": "O"}


class Disclosure(enum.IntEnum):
    """How much of an item stays."""

    NOTHING = 0
    OUTLINE = 1  # Its order of magnitude and its sign, and an attribute's name.
    ALL = 2


@dataclass(frozen=True)
class Item:
    key: Hashable
    place: str  # Where it is in the bundle.
    shown: str  # Its value if that is short, or else its shape.
    change: Callable[[Disclosure, np.random.Generator], None]  # Puts a stand-in into its draft.
    may_set_sizes: bool = False


def items_of(reproducer: Reproducer) -> dict[Hashable, Item]:
    items: dict[Hashable, Item] = {}
    for item in _Draft(reproducer).items():
        items.setdefault(item.key, item)
    return items


def keeping(reproducer: Reproducer, kept: Mapping[Hashable, Disclosure]) -> Reproducer:
    """A copy with stand-ins. `kept` has every item, in the order of `items_of`."""
    draft, seeds = _Draft(reproducer), {key: seed for seed, key in enumerate(kept)}
    for item in list(draft.items()):
        if kept[item.key] is not Disclosure.ALL:
            item.change(kept[item.key], np.random.default_rng(seeds[item.key]))
    return draft.finished()


class _Draft:
    def __init__(self, reproducer: Reproducer) -> None:
        self._source = reproducer
        self._model = reproducer.copy()
        self._feeds = dict(reproducer.feeds)
        self._options = dict(reproducer.provider_options)
        self._operators: dict[tuple[str, str], str] = {}
        self._numbers = itertools.count()

    def items(self) -> Iterator[Item]:
        for name, value in self._feeds.items():
            yield Item(("input", name), name, _shown(value), functools.partial(self._feed, name))
        for graph in all_graphs(self._model.graph):
            for tensor in graph.initializer:
                yield self._tensor(tensor, tensor.name)
            for sparse in graph.sparse_initializer:
                yield from self._sparse(sparse, sparse.values.name)
            for node in graph.node:
                yield from self._node(node)
        for key, text in self._options.items():
            drop = functools.partial(self._drop_option, key)
            yield Item(("option", key), f"the provider option {key}", text, drop)

    def finished(self) -> Reproducer:
        for graph in all_graphs(self._model.graph):
            for node in graph.node:
                for position in reversed(range(len(node.attribute))):
                    if not node.attribute[position].name:
                        del node.attribute[position]
        if self._operators and all(e.domain != _OUR_DOMAIN for e in self._model.opset_import):
            self._model.opset_import.add(domain=_OUR_DOMAIN, version=1)
        drop_unused_opsets(self._model)
        options = tuple(self._options.items())
        return replace(self._source, model=self._model, feeds=self._feeds, provider_options=options)

    def _node(self, node: onnx.NodeProto) -> Iterator[Item]:
        schema = schema_of(self._model, node)
        if schema is None:
            name = f"{node.domain}::{node.op_type}".removeprefix("::")
            rename = functools.partial(self._rename_operator, node)
            yield Item(("operator", name), f"the operator of {node.name}", name, rename)
        for attribute in node.attribute:
            formal = schema.attributes.get(attribute.name) if schema else None
            # A Constant must have one of its attributes, though the schema requires none.
            required = formal is not None and (formal.required or node.op_type == "Constant")
            place = f"{attribute.name} of {node.name}"
            field = VALUE_FIELD.get(attribute.type, "")
            if field in _NUMBERS_AND_TEXT:
                value = np.array(helper.get_attribute_value(attribute), _NUMBERS_AND_TEXT[field])
                key = (node.op_type, attribute.name, self._key(value))
                change = functools.partial(_change_attribute, attribute, value, required=required)
                yield Item(key, place, _shown(value), change, value.size <= MOST_SMALL_ELEMENTS)
                continue
            if not required:  # What it holds has items of its own.
                key = (node.op_type, attribute.name, "presence")
                drop = functools.partial(_drop, attribute)
                yield Item(key, place, "its name", drop, may_set_sizes=True)
            tensors = [attribute.t] if field == "t" else attribute.tensors
            for tensor in tensors:
                yield self._tensor(tensor, place)
            one = field == "sparse_tensor"
            sparse_tensors = [attribute.sparse_tensor] if one else attribute.sparse_tensors
            for sparse in sparse_tensors:
                yield from self._sparse(sparse, place)

    def _tensor(self, tensor: onnx.TensorProto, place: str) -> Item:
        def change(kept: Disclosure, rng: np.random.Generator) -> None:
            made_up = _stand_in(numpy_helper.to_array(tensor), kept, rng)
            tensor.CopyFrom(numpy_helper.from_array(made_up, tensor.name))

        if np.prod(tensor.dims) > MOST_SMALL_ELEMENTS:
            return Item(next(self._numbers), place, show_shape(tuple(tensor.dims)), change)
        value = numpy_helper.to_array(tensor)
        return Item(self._key(value), place, _shown(value), change, may_set_sizes=True)

    def _sparse(self, sparse: onnx.SparseTensorProto, place: str) -> Iterator[Item]:
        def pack(kept: Disclosure, rng: np.random.Generator) -> None:
            first = np.arange(np.prod(sparse.values.dims), dtype=np.int64)
            sparse.indices.CopyFrom(numpy_helper.from_array(first))

        yield self._tensor(sparse.values, place)
        shape = show_shape(tuple(sparse.indices.dims))
        yield Item(next(self._numbers), f"the indices of {place}", shape, pack)

    def _key(self, value: np.ndarray) -> Hashable:
        if value.size > MOST_SMALL_ELEMENTS:
            return next(self._numbers)
        return value.dtype.name, repr(value.tolist()), value.shape

    def _feed(self, name: str, kept: Disclosure, rng: np.random.Generator) -> None:
        self._feeds[name] = _stand_in(self._feeds[name], kept, rng)

    def _drop_option(self, key: str, kept: Disclosure, rng: np.random.Generator) -> None:
        del self._options[key]

    def _rename_operator(
        self, node: onnx.NodeProto, kept: Disclosure, rng: np.random.Generator
    ) -> None:
        fresh = f"Custom{len(self._operators)}"
        node.op_type = self._operators.setdefault((node.domain, node.op_type), fresh)
        node.domain = _OUR_DOMAIN


def _drop(attribute: AttributeProto, kept: Disclosure, rng: np.random.Generator) -> None:
    """One with no name is taken out of its node at the end."""
    if kept is Disclosure.NOTHING:
        attribute.name = ""


def _change_attribute(
    attribute: AttributeProto,
    value: np.ndarray,
    kept: Disclosure,
    rng: np.random.Generator,
    *,
    required: bool,
) -> None:
    made_up = _stand_in(value, kept, rng).tolist()
    attribute.CopyFrom(helper.make_attribute(attribute.name, made_up, attr_type=attribute.type))
    if not required:
        _drop(attribute, kept, rng)


def _stand_in(value: np.ndarray, kept: Disclosure, rng: np.random.Generator) -> np.ndarray:
    """No integer is zero, since it may be a step or a divisor."""
    if value.dtype.kind in "OSU":
        return np.array([f"text{n}" for n in range(value.size)], object).reshape(value.shape)
    if value.dtype.kind == "b":
        return np.asarray(rng.random(value.shape) < 0.5)
    scale, signed = 1.0, is_float(value.dtype) and value.size > 1
    if kept is Disclosure.OUTLINE:
        wide = convert(value.real, np.float64)
        peak = largest_magnitude(wide)
        if not is_float(value.dtype) and value.ndim == 1 and 0 < value.size <= _LONGEST_SHAPE:
            peak = float(np.abs(wide).min())  # If it is a shape, it must not ask for more memory.
        scale, signed = 10.0 ** np.floor(np.log10(peak or 1)), bool((wide < 0).any())
    sizes: np.ndarray
    if is_float(value.dtype):
        sizes = rng.uniform(scale / 10, scale, value.shape)
    else:
        sizes = rng.integers(1, max(min(int(scale), 10**18), 1), value.shape, endpoint=True)
    if signed:
        sizes = sizes * (rng.choice((-1, 1), value.shape) if value.size > 1 else -1)
    return np.asarray(sizes).astype(value.dtype)


def _shown(value: np.ndarray) -> str:
    if value.size > _MOST_SHOWN_ELEMENTS:
        return show_shape(value.shape)
    parts = (x.decode(errors="replace") if isinstance(x, bytes) else str(x) for x in value.flat)
    text = ", ".join(parts)
    return text if len(text) <= _LONGEST_SHOWN else f"{text[:_LONGEST_SHOWN]}..."
