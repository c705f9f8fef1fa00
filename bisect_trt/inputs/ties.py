"""Sizes that must move together, such as a mask as long as the past and the new tokens.

They are learnt from the reference at small sizes: one size grows, and whichever others have to
follow before the model runs again are tied to it.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

import onnx

from bisect_trt.core.experiment import Shape
from bisect_trt.inputs.conform import Slot

Shapes = Mapping[str, Shape]
Group = tuple[tuple[str, int], ...]  # Axes, by input and position, that always have one size.
Sizes = Mapping[Group, int]

_SMALL = 4  # Cheap to run, and unlike 1 it does not broadcast.
_MOST_TRIES = 48  # To make one set of sizes run. A decoder with no dimension named needs about 20.


@dataclass(frozen=True)
class ReferenceFailure:
    """The first node that the reference cannot run on some input."""

    node: str
    reason: str
    inputs: Collection[str]  # The model's inputs that reach it.
    operands: Sequence[Shape]  # The shapes that it reads or is asked for.
    progress: int  # How many tensors could be computed.
    declared: Mapping[str, onnx.ValueInfoProto]  # All the model's inputs, to name their sizes.


@dataclass(frozen=True)
class Tie:
    """A size, as a sum of multiples of others that are free."""

    terms: Mapping[Group, int]
    offset: int

    def at(self, sizes: Sizes) -> int:
        return self.offset + sum(times * sizes[term] for term, times in self.terms.items())

    def __str__(self) -> str:
        total = " + ".join(_show(term, times) for term, times in self.terms.items())
        if self.offset:
            total += f" {'+' if self.offset > 0 else '-'} {abs(self.offset)}"
        return total


@dataclass(frozen=True)
class Ties:
    groups: Sequence[Group]
    tied: Mapping[Group, Tie]
    example: Shapes | None = None  # Shapes that the reference has run.

    def applied(self, shapes: Shapes) -> Shapes:
        """Every tied size follows the free ones, however far."""
        sizes = _sizes(self.groups, shapes)
        return _with(shapes, {**sizes, **{g: max(t.at(sizes), 0) for g, t in self.tied.items()}})

    def nearest(self, shapes: Shapes, low: Shapes, high: Shapes) -> list[Shapes]:
        """Consistent shapes within the bounds: one for each term of a sum that can give way."""
        least = {g: max(low[name][axis] for name, axis in g) for g in self.groups}
        most = {g: min(high[name][axis] for name, axis in g) for g in self.groups}
        found: list[Shapes] = []
        for first in self.groups:
            sizes = _sizes(self.groups, shapes)
            for group, tie in self.tied.items():
                for term in sorted(tie.terms, key=lambda term: term != first):
                    over, under = tie.at(sizes) - most[group], least[group] - tie.at(sizes)
                    steps = math.ceil(max(over, under, 0) / tie.terms[term])
                    moved = sizes[term] + (-steps if over > 0 else steps)
                    sizes[term] = min(max(moved, least[term]), most[term])
            near = self.applied(_with(shapes, sizes))
            if near not in found and all(within(low[n], near[n], high[n]) for n in near):
                found.append(near)
        return found

    def free_sizes(self, name: str) -> set[Group]:
        """Those that decide this input's shape."""
        own = [group for group in self.groups if name in dict(group)]
        return {term for g in own for term in (self.tied[g].terms if g in self.tied else (g,))}

    def __str__(self) -> str:
        equations = [f"{_show(group)} = {tie}" for group, tie in self.tied.items()]
        return ", ".join(equations) or "one size for dimensions of one name"


def _show(group: Group, times: int = 1) -> str:
    name, axis = group[0]
    return f"{times} x {name}[{axis}]" if times > 1 else f"{name}[{axis}]"


def within(low: Shape, now: Shape, high: Shape) -> bool:
    return len(now) == len(low) and all(a <= b <= c for a, b, c in zip(low, now, high, strict=True))


def size_groups(slots: Sequence[Slot], known: Sequence[Shapes]) -> list[Group]:
    """Free axes of one name, or of inputs that are read alike and are equal in all of `known`."""
    groups: list[tuple[set[object], Group]] = []
    for slot in slots:
        dims = slot.dims if slot.dims is not None else ("?",) * len(known[0][slot.name])
        form = tuple(dim if isinstance(dim, int) else None for dim in dims)
        for axis in (axis for axis, size in enumerate(form) if size is None):
            seen = tuple(shapes.get(slot.name, ())[axis : axis + 1] for shapes in known)
            keys = {dims[axis], (slot.dtype, form, slot.mask, slot.readers, axis, seen)} - {"?"}
            joined = [group for group in groups if group[0] & keys]
            axes = (*(each for _, group in joined for each in group), (slot.name, axis))
            groups = [group for group in groups if group not in joined]
            groups.append((keys.union(*(group[0] for group in joined)), axes))
    return [axes for _, axes in groups]


def learn_ties(
    groups: Sequence[Group],
    start: Shapes,
    samples: Sequence[Shapes],
    refusal: Callable[[Shapes], ReferenceFailure | None],
) -> Ties:
    """`samples` are the user's own shapes. A tie that one of them breaks is dropped."""

    def mended(sizes: Sizes, movable: Sequence[Group], step: int) -> Sizes | None:
        attempts = _attempts(sizes, movable, step, lambda now: refusal(_with(start, now)))
        return next(filter(None, itertools.islice(attempts, _MOST_TRIES)), None)

    small = dict.fromkeys(groups, _SMALL)
    one_row = {group: _SMALL if group[0][1] else 1 for group in groups}
    starts = [small, one_row, _sizes(groups, start), *({**one_row, g: 1} for g in groups)]
    distinct = (sizes for number, sizes in enumerate(starts) if sizes not in starts[:number])
    # The batch goes last: more rows would also mend a mask that is read flattened.
    movable = sorted(groups, key=lambda group: not group[0][1])
    base = next(filter(None, (mended(sizes, movable, _SMALL) for sizes in distinct)), None)
    if base is None:
        return Ties(groups, {})

    terms: dict[Group, dict[Group, int]] = {}
    # A sum or a multiple is larger than its terms, so they come first and are the free ones.
    order = sorted(groups, key=lambda group: (base[group], group[0][1]))
    for number, group in enumerate(order[:-1]):
        if group not in terms:
            step = max(base[group], 2)  # Doubling keeps a size divisible.
            later = sorted(order[number + 1 :], key=lambda g: bool(g[0][1]) != bool(group[0][1]))
            grown = mended({**base, group: base[group] + step}, later, step) or base
            for other in later:
                times, rest = divmod(grown[other] - base[other], step)
                if times > 0 and not rest:
                    terms.setdefault(other, {})[group] = times
    tied = {g: Tie(each, base[g] - Tie(each, 0).at(base)) for g, each in terms.items()}
    real = [_sizes(groups, shapes) for shapes in samples]
    kept = {g: tie for g, tie in tied.items() if all(tie.at(sizes) == sizes[g] for sizes in real)}
    return Ties(groups, kept, _with(start, base))


def _attempts(
    sizes: Sizes,
    movable: Sequence[Group],
    step: int,
    refusal: Callable[[Sizes], ReferenceFailure | None],
    before: tuple[int, int] = (-1, 0),
) -> Iterator[Sizes | None]:
    """Yields for each try the sizes if they run, or None. Goes on from tries that got further."""
    refused = refusal(sizes)
    yield None if refused else sizes
    if refused is None:
        return
    apart = [
        abs(a - b)
        for one, other in itertools.combinations(refused.operands, 2)
        for a, b in zip(one[::-1], other[::-1], strict=False)
        if a != b and min(a, b) > 1
    ]
    inner = [abs(a[-1] - b[-2]) for a, b in itertools.pairwise(refused.operands) if a and b[1:]]
    # One node can need several moves, as a mask with an axis for the queries does.
    progress = (refused.progress, -len(apart))
    if progress <= before:
        return
    changes = [change for change in (*apart, *inner) if change]  # `inner` is a matrix product's.
    for change in dict.fromkeys((step, *changes, *(-change for change in changes))):
        for group in movable:
            if sizes[group] + change > 1 and any(name in refused.inputs for name, _ in group):
                moved = {**sizes, group: sizes[group] + change}
                rest = [other for other in movable if other != group]
                yield from _attempts(moved, rest, step, refusal, progress)


def _sizes(groups: Sequence[Group], shapes: Shapes) -> dict[Group, int]:
    return {group: shapes[group[0][0]][group[0][1]] for group in groups}


def _with(shapes: Shapes, sizes: Sizes) -> Shapes:
    by_axis = {axis: size for group, size in sizes.items() for axis in group}
    return {
        name: tuple(by_axis.get((name, axis), size) for axis, size in enumerate(shape))
        for name, shape in shapes.items()
    }
