"""Carries the user's optimisation profiles to any tensor, so that a cut is built under them too."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from bisect_trt.core.experiment import Profile, Shape, Span
from bisect_trt.numerics.evaluation import Fact

FactsAt = Callable[[Profile, int], Mapping[str, Fact]]


class Spans:
    """`facts_at(profile, 0 | 1 | 2)` describes every tensor at that profile's min, opt or max."""

    def __init__(self, profiles: Sequence[Profile] = (), facts_at: FactsAt | None = None) -> None:
        self._profiles = profiles
        self._facts_at = facts_at

    def of(self, tensor: str, value: np.ndarray) -> list[Span | None]:
        """One entry for each profile: None where the tensor stays as `value` is."""
        return [
            profile.get(tensor) or _span([facts.get(tensor) for facts in bounds], value)
            for profile, bounds in zip(self._profiles, self._facts, strict=True)
        ]

    def varies(self, tensor: str, now: Fact | None) -> bool:
        seen = {(now.shape, now.values)} if now else set()
        for bounds in self._facts:
            seen.update((f[tensor].shape, f[tensor].values) for f in bounds if tensor in f)
        return len(seen) > 1

    @functools.cached_property
    def _facts(self) -> list[list[Mapping[str, Fact]]]:
        return [
            [self._facts_at(profile, bound) for bound in range(3)]
            if self._facts_at and is_dynamic(profile)
            else []
            for profile in self._profiles
        ]


def is_dynamic(profile: Profile) -> bool:
    return any(len({*s.shapes}) > 1 or len({*(s.values or ())}) > 1 for s in profile.values())


def _span(bounds: Sequence[Fact | None], value: np.ndarray) -> Span | None:
    facts = [fact for fact in bounds if fact and len(fact.shape) == value.ndim]
    if len(facts) < 3:
        return None
    shapes = _ordered([fact.shape for fact in facts], value.shape)
    if shapes[0] != shapes[2]:
        return Span(shapes)
    held = [fact.values for fact in facts if fact.values is not None]
    if len(held) == 3 and value.dtype.kind in "iu":
        values = _ordered(held, tuple(value.reshape(-1).tolist()))
        return Span(shapes, values) if values[0] != values[2] else None
    return None


def _ordered(bounds: Sequence[Shape], now: Shape) -> tuple[Shape, Shape, Shape]:
    """A size that depends on the data need not grow with the profile."""
    columns = list(zip(*bounds, now, strict=True))
    return tuple(map(min, columns)), bounds[1], tuple(map(max, columns))
