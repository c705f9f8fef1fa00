"""Inputs inside a profile whose axes are not all at the same end of their ranges.

A profile's min and max can hide much: a square image stays square, and a model that resizes it may
give one size for both.
"""

from __future__ import annotations

from collections.abc import Iterator

from bisect_trt.core.experiment import Profile, Shape
from bisect_trt.diagnose.reproduce.whole_model import WholeModel, corner, holds, shapes_of
from bisect_trt.trial import Trial

_MOST_SHAPES = 8  # Each costs a run of the reference. This many are every corner of three axes.


def uneven_trials(model: WholeModel, profile: Profile) -> list[Trial]:
    """With each free axis alone at its max, and alone at its min."""
    found, seen = [], []
    for shapes in list(_uneven_shapes(model, profile))[:_MOST_SHAPES]:
        for feeds in model.near(model.origin.feeds, shapes, profile):
            if shapes_of(feeds) not in seen and holds(profile, feeds) and not model.refusal(feeds):
                seen.append(shapes_of(feeds))
                found.append(model.trial(feeds))
    return found


def _uneven_shapes(model: WholeModel, profile: Profile) -> Iterator[dict[str, Shape]]:
    low, high = corner(profile, 0), corner(profile, 2)
    if low == high:
        return
    free = [
        group
        for group in model.ties.groups
        if any(name in low and low[name][axis] != high[name][axis] for name, axis in group)
    ]
    if len(free) < 2:
        return
    for one, others in ((high, low), (low, high)):
        for group in free:
            yield {
                name: tuple(
                    one[name][axis] if (name, axis) in group else size
                    for axis, size in enumerate(shape)
                )
                for name, shape in others.items()
            }
