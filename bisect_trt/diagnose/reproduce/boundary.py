"""Finds where, between a shape that is right and one that is wrong, the fault begins.

Invariant: the lower end has been seen right and the upper end wrong, on the one engine.
"""

from __future__ import annotations

import heapq
from collections.abc import Callable, Iterator, Mapping

from bisect_trt.core.experiment import Shape

Shapes = Mapping[str, Shape]
_MOST_REFUSED = 8  # In a row. The roundest sizes go first, so more would seldom find one that runs.


def boundary(
    right: Shapes, wrong: Shapes, is_wrong: Callable[[Shapes], bool | None]
) -> tuple[Shapes, Shapes]:
    """Two neighbouring sets of shapes. All dimensions move together, so that equal ones stay so.

    `is_wrong` gives None for shapes that the model cannot take, and they count for neither side.
    """
    pairs = {name: list(zip(right[name], wrong[name], strict=True)) for name in right}
    steps = max((abs(b - a) for dims in pairs.values() for a, b in dims), default=0)

    def at(step: int) -> Shapes:
        return {
            name: tuple(a + (b - a) * step // max(steps, 1) for a, b in dims)
            for name, dims in pairs.items()
        }

    def roundness(step: int) -> int:
        return sum((size & -size).bit_length() for shape in at(step).values() for size in shape)

    def choices(low: int, high: int) -> Iterator[int]:
        # Small shapes are much cheaper to check, so the search doubles before it halves.
        middle = min(2 * low + 1, (low + high) // 2)
        yield middle
        others = (step for step in range(low + 1, high) if step != middle)
        yield from heapq.nlargest(_MOST_REFUSED, others, key=roundness)

    low, high = 0, steps
    while high - low > 1:
        for step in choices(low, high):
            if (found := is_wrong(at(step))) is not None:
                low, high = (low, step) if found else (step, high)
                break
        else:
            break
    return at(low), at(high)
