"""The usual mistakes in calling an engine, as what each does to an input or to an output."""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from bisect_trt.core.experiment import Shape
from bisect_trt.diagnose.reproduce.actual import ActualOutputs, reinterpreted, types_like
from bisect_trt.diagnose.reproduce.whole_model import Feeds, corner, shapes_of
from bisect_trt.graph.shape_inputs import shape_inputs
from bisect_trt.inputs.interface import interface_of
from bisect_trt.numerics.rounding import convert, is_float

Kind = Literal[
    "layout",
    "channel order",
    "element type",
    "swapped inputs",
    "swapped outputs",
    "first row",
    "stale shape",
]
_MOST_PERMUTED = 3  # Of more inputs that look alike, only pairs are swapped.
_MOST_STALE_GROWTH = 4  # A larger shape would read mostly what lies beyond the user's buffer.


@dataclass(frozen=True)
class Mistake:
    kind: Kind
    tensors: tuple[str, ...]
    on_output: bool = False
    axes: tuple[int, ...] = ()  # The order that the caller took them to have, or the channels' own.
    stored_so: bool = False  # It is the engine's buffer that has that order.
    types: tuple[str, ...] = ()  # The engine's, and the caller's.
    sources: tuple[str, ...] = ()  # The tensor whose values each one got.
    shapes: tuple[Shape, ...] = ()  # At which the engine ran.

    @property
    def like_a_fault(self) -> bool:
        """A faulty kernel too may skip rows, or write its result in another order."""
        return self.kind in ("first row", "stale shape") or (
            self.kind == "layout" and self.on_output
        )


Mistakes = tuple[Mistake, ...]
# One change to one tensor. Its mistakes are still without that tensor's name.
_Change = tuple[Mistakes, np.ndarray]


@dataclass(frozen=True, eq=False)
class Misreading:
    """What the engine wrote, if the caller read it with these mistakes."""

    mistakes: Mistakes
    source: str  # The output that it is.
    values: np.ndarray  # Flat. Only its start, if the caller got no more.


def mistaken_feeds(actual: ActualOutputs) -> Iterator[tuple[Mistakes, Feeds]]:
    """What the engine would really have been given. Those that suit any model come first."""
    feeds, graph = actual.trial.experiment.feeds, actual.trial.graph
    sizing = shape_inputs(graph.model.graph, feeds)  # Nonsense there asks for any amount of memory.
    data = {n: v for n, v in feeds.items() if n not in sizing and v.size and v.dtype != object}
    yield from _stale_shapes(actual)
    yield from _first_rows(data)

    changed: dict[Mistakes, dict[str, np.ndarray]] = defaultdict(dict)
    for name, value in data.items():
        for mistakes, other in (*_rearranged(value), *_mistyped(value, actual.types[name])):
            changed[mistakes][name] = other
    for mistakes, values in changed.items():
        yield about(mistakes, *values), values
    yield from _swapped(data)
    for mistakes, values in changed.items():
        if len(values) > 1:
            for name in values:
                yield about(mistakes, name), {name: values[name]}


def readings(
    actual: ActualOutputs, name: str, results: Mapping[str, np.ndarray]
) -> Iterator[Misreading]:
    """The ways to misread the output `name`, where the engine's outputs are `results`."""
    given, result = actual.observation.tensors[name], results[name]
    changes = [*_misread(given, actual.types[name])]
    if given.size == result.size:
        changes += [*_rearranged(given.reshape(result.shape)), *_stored_otherwise(given, result)]
    if result.ndim and len(result) > 1 and _batch(actual.trial.experiment.feeds) == len(result):
        if not given.reshape(-1)[result[0].size :].any():
            changes.append(((Mistake("first row", ()),), given.reshape(-1)[: result[0].size]))
    for mistakes, values in changes:
        yield Misreading(about(mistakes, name, on_output=True), name, values.reshape(-1))
    for source, other in results.items():
        if source != name and other.dtype != object:
            numbers = is_float(other.dtype) == is_float(given.dtype)
            values = given.reshape(-1) if numbers else reinterpreted(given, actual.types[source])
            yield Misreading(
                (Mistake("swapped outputs", (name,), on_output=True, sources=(source,)),),
                source,
                values,
            )


def about(mistakes: Mistakes, *tensors: str, on_output: bool = False) -> Mistakes:
    return tuple(replace(each, tensors=tensors, on_output=on_output) for each in mistakes)


def _rearranged(value: np.ndarray) -> Iterator[_Change]:
    """An image library gives channels last and in reverse, so both together are tried too."""
    flips: list[_Change] = [((), value)]
    if value.ndim > 2:
        for axis in sorted({value.ndim - 1, 1, 0 if value.ndim == 3 else 1}):
            if value.shape[axis] in (3, 4):
                order = [2, 1, 0, 3][: value.shape[axis]]
                flips.append(
                    ((Mistake("channel order", (), axes=(axis,)),), value.take(order, axis))
                )
    yield from flips[1:]
    for (flip, flipped), axes in itertools.product(flips, _axis_orders(value.shape)):
        layout = Mistake("layout", (), axes=axes)
        yield (layout, *flip), flipped.transpose(axes).reshape(value.shape)


def _stored_otherwise(given: np.ndarray, result: np.ndarray) -> Iterator[_Change]:
    for axes in _axis_orders(result.shape):
        stored = given.reshape([result.shape[axis] for axis in axes])
        layout = Mistake("layout", (), axes=axes, stored_so=True)
        yield (layout,), stored.transpose(np.argsort(axes))


def _axis_orders(shape: Shape) -> Iterator[tuple[int, ...]]:
    """Channels last or first, the last two swapped, and Fortran's. Only those that move data."""
    every = tuple(range(len(shape)))
    orders = [
        order
        for start in ((1, 0) if len(shape) == 3 else (1,))  # An image may have no batch axis.
        for head, tail in [(every[:start], every[start:])]
        for order in (head + tail[1:] + tail[:1], head + tail[-1:] + tail[:-1])
    ]
    seen = {tuple(axis for axis in every if shape[axis] > 1)}
    for order in (*orders, every[:-2] + every[:-3:-1], every[::-1]):
        if (effect := tuple(axis for axis in order if shape[axis] > 1)) not in seen:
            seen.add(effect)
            yield order


def _mistyped(value: np.ndarray, taken: np.dtype) -> Iterator[_Change]:
    """With no engine to ask, INT64 may also be the INT32 that TensorRT 8 makes of it."""
    engine_types = [taken, np.dtype(np.int32)] if taken == np.int64 else [taken]
    for engine in engine_types:
        for caller in _holding(value, engine):
            read = _buffer(reinterpreted(convert(value, caller), engine), value.shape)
            yield (_type_mistake(engine, caller),), convert(read, value.dtype)


def _misread(given: np.ndarray, dtype: np.dtype) -> Iterator[_Change]:
    """The caller may have converted the values since, so their present type is only the first."""
    later = [t for t in map(np.dtype, ("f4", "f2", "i8", "i4")) if _keeps(given, t)]
    for caller, engine in itertools.product(
        dict.fromkeys((given.dtype, *later)), types_like(dtype)
    ):
        if caller != engine:
            yield (_type_mistake(engine, caller),), reinterpreted(convert(given, caller), engine)


def _holding(value: np.ndarray, engine: np.dtype) -> list[np.dtype]:
    """The other types in which a caller may well have these values."""
    exact = [t for t in map(np.dtype, ("i8", "i4", "u1", "f4")) if _keeps(value, t)]
    rounded = map(np.dtype, ("f8", "f4", "f2") if is_float(engine) else ())
    return [each for each in dict.fromkeys((*rounded, *exact)) if each != engine]


def _keeps(value: np.ndarray, dtype: np.dtype) -> bool:
    return bool(np.all(convert(value, dtype) == value))


def _type_mistake(engine: np.dtype, caller: np.dtype) -> Mistake:
    return Mistake("element type", (), types=(engine.name, caller.name))


def _swapped(data: Feeds) -> Iterator[tuple[Mistakes, Feeds]]:
    """Only buffers of one size, since any other swap reads beyond one of them."""
    alike = defaultdict(list)
    for name, value in data.items():
        alike[value.nbytes].append(name)
    for names in alike.values():
        orders = [(pair, pair[::-1]) for pair in itertools.combinations(names, 2)]
        if len(names) == _MOST_PERMUTED:
            orders += [(tuple(names), (*names[n:], *names[:n])) for n in (1, 2)]  # type: ignore[misc]
        for targets, sources in orders:
            yield (
                (Mistake("swapped inputs", targets, sources=sources),),
                {
                    name: reinterpreted(data[source], data[name].dtype).reshape(data[name].shape)
                    for name, source in zip(targets, sources, strict=True)
                },
            )


def _first_rows(data: Feeds) -> Iterator[tuple[Mistakes, Feeds]]:
    """The engine ran on the whole batch, but only one row of it was copied there."""
    rows = _batch(data)
    batched = {n: _buffer(v[:1], v.shape) for n, v in data.items() if v.ndim and len(v) == rows}
    if rows > 1:
        yield (Mistake("first row", tuple(batched)),), batched


def _stale_shapes(actual: ActualOutputs) -> Iterator[tuple[Mistakes, Feeds]]:
    feeds = actual.trial.experiment.feeds
    for shapes in _other_shapes(actual):
        stale = {name: shape for name, shape in shapes.items() if shape != feeds[name].shape}
        growth = [math.prod(stale[name]) / max(feeds[name].size, 1) for name in stale]
        rows = {s[0] for n, s in stale.items() if s[1:] == feeds[n].shape[1:]}
        only_rows = all(s[1:] == feeds[n].shape[1:] for n, s in stale.items())
        # More rows than were asked for leave those that were as they should be.
        if stale and 0 < min(growth) <= max(growth) <= (1 if only_rows else _MOST_STALE_GROWTH):
            kind: Kind = "first row" if only_rows and rows == {1} else "stale shape"
            mistake = Mistake(kind, tuple(stale), shapes=tuple(stale.values()))
            yield (mistake,), {name: _buffer(feeds[name], stale[name]) for name in stale}


def _other_shapes(actual: ActualOutputs) -> Iterator[Mapping[str, Shape]]:
    """A batch of one, those that the outputs' extent points to, and the profiles' bounds."""
    own = shapes_of(actual.trial.experiment.feeds)
    free = {
        (slot.name, axis)
        for slot in interface_of(actual.trial.graph).inputs
        for axis, size in enumerate(slot.dims or ())
        if isinstance(size, str)
    }

    def resized(size_of: Callable[[int, int], float]) -> dict[str, Shape]:
        return {
            name: tuple(
                math.ceil(round(size_of(axis, size), 6)) if (name, axis) in free else size
                for axis, size in enumerate(shape)
            )
            for name, shape in own.items()
        }

    def scaled(factors: Mapping[int, float]) -> dict[str, Shape]:
        return resized(lambda axis, size: size * factors.get(axis, 1))

    yield resized(lambda axis, size: size if axis else 1)
    axes = sorted({axis for _, axis in free})
    for name, right in actual.trial.expected.values(actual.observation.symptom.wrong).items():
        given = actual.observation.tensors[name]
        if right.size and given.ndim == right.ndim and given.shape != right.shape:
            yield scaled(dict(enumerate(np.divide(given.shape, right.shape))))
        elif right.size and (written := np.flatnonzero(given)[-1:] + 1).size:
            for group in (*([axis] for axis in axes), [axis for axis in axes if axis]):
                yield scaled(
                    dict.fromkeys(group, (written[0] / right.size) ** (1 / len(group or [0])))
                )
    yield {  # Portrait for landscape.
        name: (*shape[:-2], shape[-1], shape[-2])
        for name, shape in own.items()
        if len(shape) > 2 and {(name, len(shape) - 1), (name, len(shape) - 2)} <= free
    }
    for profile, bound in itertools.product(actual.model.problem.profiles, range(3)):
        yield corner(profile, bound)


def _batch(feeds: Feeds) -> int:
    """The leading size of the largest input."""
    largest = max(feeds.values(), key=np.size, default=np.empty(()))
    return len(largest) if largest.ndim > 1 else 0


def _buffer(value: np.ndarray, shape: Shape) -> np.ndarray:
    """The same memory under another shape. What lies beyond it is taken to be zero."""
    held, flat = np.zeros(math.prod(shape), value.dtype), value.reshape(-1)
    held[: flat.size] = flat[: held.size]
    return held.reshape(shape)
