"""Finds which of many tensors holds a value, without comparing every pair in full."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping

import numpy as np

from bisect_trt.numerics.rounding import is_float
from bisect_trt.thresholds import MASK_MAGNITUDE

_SAMPLED = 2048
_NEAR = 0.1  # Further apart than this, two tensors are not worth a closer look.
_AS_NEAR = 2.0  # A tensor this many times as far as the nearest may be a copy of it.


def nearest(values: Mapping[str, np.ndarray], tensors: Mapping[str, np.ndarray]) -> dict[str, str]:
    """By tensor: the first of the values that are nearest to it, if no tensor is far nearer."""
    groups: dict[object, dict[str, np.ndarray]] = defaultdict(dict)
    for name, tensor in tensors.items():
        if tensor.dtype.kind not in "OUSc":
            groups[_kind(tensor)][name] = _sample(tensor)
    best: dict[str, tuple[float, str]] = {}
    for key, value in values.items():
        if not (is_telling(value) and (group := groups.get(_kind(value)))):
            continue
        sample = _sample(value)
        errors = {name: _apart(sample, other) for name, other in group.items()}
        limit = min(_NEAR, _AS_NEAR * min(errors.values()))
        for name, error in errors.items():
            if error <= limit and (name not in best or error < best[name][0]):
                best[name] = error, key
    return {name: key for name, (_, key) in best.items()}


def is_telling(value: np.ndarray) -> bool:
    """A tensor that is one number throughout is like too many others to be told by its value."""
    if value.dtype.kind in "OUSc" or not value.size:
        return False
    if value.size == 1:
        return is_float(value.dtype) and value.item() not in (0, 1)
    return bool((value != value.flat[0]).any())


def _kind(tensor: np.ndarray) -> object:
    return tensor.shape, is_float(tensor.dtype)


def _sample(tensor: np.ndarray) -> np.ndarray:
    """A mask's fill counts as zero, since it would drown the other values."""
    flat = tensor.reshape(-1)
    if flat.size > _SAMPLED:
        flat = flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLED)]
    wide = flat.astype(np.float64)
    return np.where(wide > -MASK_MAGNITUDE, np.minimum(wide, 1e30), 0)


def _apart(one: np.ndarray, other: np.ndarray) -> float:
    return float(np.linalg.norm(one - other) / (np.linalg.norm(one) + 1e-30))
