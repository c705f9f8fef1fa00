"""Finds where, between a shape that is right and one that is wrong, the fault begins.

Invariant: the lower end has been seen right and the upper end wrong, on the one engine.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

from bisect_trt.experiment import Shape

Shapes = Mapping[str, Shape]


def boundary(
    right: Shapes, wrong: Shapes, is_wrong: Callable[[Shapes], bool]
) -> tuple[Shapes, Shapes]:
    """Two neighbouring sets of shapes. All dimensions move together, so that equal ones stay so."""
    pairs = {name: list(zip(right[name], wrong[name], strict=True)) for name in right}
    steps = max((abs(b - a) for dims in pairs.values() for a, b in dims), default=0)

    def at(step: int) -> Shapes:
        return {
            name: tuple(a + (b - a) * step // max(steps, 1) for a, b in dims)
            for name, dims in pairs.items()
        }

    low, high = 0, steps
    while high - low > 1:
        # Small shapes are much cheaper to check, so the search doubles before it halves.
        middle = min(2 * low + 1, (low + high) // 2)
        if is_wrong(at(middle)):
            high = middle
        else:
            low = middle
    return at(low), at(high)
