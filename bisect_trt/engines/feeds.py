"""Gives each input the type that the built engine reports, which need not be the model's."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from bisect_trt.engines.process import dtype_named
from bisect_trt.errors import InputError
from bisect_trt.numerics.rounding import convert, is_float


def in_engine_types(
    feeds: Mapping[str, np.ndarray], types: Mapping[str, str]
) -> dict[str, np.ndarray]:
    """A float may lose digits, as it does for every caller. No value may be lost."""
    converted = dict(feeds)
    for name, value in feeds.items():
        if types.get(name, value.dtype.name) == value.dtype.name:
            continue
        converted[name] = held = convert(value, dtype_named(types[name]))
        if is_float(value.dtype) and is_float(held.dtype):
            kept = np.isfinite(held) == np.isfinite(value)
        else:
            kept = (convert(held, value.dtype) == value) & ((held < 0) == (value < 0))
        if not np.all(kept):
            raise InputError(
                f"The engine takes the {value.dtype} input '{name}' as {held.dtype}, which cannot "
                f"hold values such as {value[~kept].flat[0]}.",
                f"Bring the values into the range of {held.dtype}, or use an engine that takes "
                f"{value.dtype}.",
            )
    return converted
