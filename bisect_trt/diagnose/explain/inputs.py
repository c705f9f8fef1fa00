"""What is special about an input on which a fault shows, where random data passes."""

from __future__ import annotations

import functools
from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.rounding import convert, is_float
from bisect_trt.trial import Trial


@dataclass(frozen=True)
class _Traits:
    peak: float
    typical: float
    zeros: float
    non_finite: int


@functools.lru_cache(1)  # A finding is worded again at each change.
def what_is_special(trial: Trial, random: Trial, tensors: tuple[str, ...]) -> str:
    names = [name for name in tensors if not trial.graph.is_derived(name)]
    usual = random.expected.values(names)
    for name, value in trial.expected.values(names).items():
        if name in usual and value.size and usual[name].size and is_float(value.dtype):
            if contrast := _contrast(_traits(value), _traits(usual[name])):
                return f"Random data passes. With your input, {name} {contrast}."
    return "Random data passes, though your values there are not unusual in range, zeros or NaN."


def _traits(value: np.ndarray) -> _Traits:
    magnitude = np.abs(convert(value, np.float32))
    finite = magnitude[np.isfinite(magnitude)]
    peak, typical = (float(finite.max()), float(np.median(finite))) if finite.size else (0.0, 0.0)
    return _Traits(peak, typical, float((magnitude == 0).mean()), value.size - finite.size)


def _contrast(yours: _Traits, usual: _Traits) -> str:
    if yours.non_finite and not usual.non_finite:
        return f"holds {yours.non_finite} NaN or infinite values"
    if yours.peak > 3 * usual.peak:
        return f"reaches {yours.peak:.3g}, against {usual.peak:.3g}"
    if yours.zeros > 2 * usual.zeros and (yours.zeros > 0.05 or not usual.zeros):
        return f"is {yours.zeros:.1%} exact zeros, against {usual.zeros:.1%}"
    if 10 * yours.typical < usual.typical:
        return f"is typically {yours.typical:.3g}, against {usual.typical:.3g}"
    return ""
