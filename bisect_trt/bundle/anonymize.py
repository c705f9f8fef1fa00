"""Replaces a user's names and values with synthetic ones, wherever the failure survives that."""

from __future__ import annotations

from collections.abc import Collection

import numpy as np
from onnx import numpy_helper

from bisect_trt.bundle.reproducer import Gate, Reproducer
from bisect_trt.diagnose.reduce.minimal import minimal_subset
from bisect_trt.graph.rename import strip_text
from bisect_trt.graph.weights import all_tensors
from bisect_trt.inputs.conform import show_shape
from bisect_trt.numerics.rounding import convert, is_float, largest_magnitude

_MOST_STRUCTURAL_INTEGERS = 16


def anonymize(reproducer: Reproducer, gate: Gate) -> tuple[Reproducer, list[str]]:
    """Also returns exactly what of the user's remains."""
    names: dict[str, str] = {}
    reproducer = reproducer.renamed(lambda name: names.setdefault(name, f"t{len(names)}"))
    strip_text(reproducer.model)
    values = _values(reproducer)
    structural = [name for name, value in values.items() if _is_structural(value)]
    replaceable = [name for name in values if name not in structural]

    def survives(kept: Collection[str]) -> bool:
        return gate(_synthetic(reproducer, set(replaceable) - set(kept))) is not None

    # With no failure to keep, as for an export fault, there is no reason to keep any value.
    needed = replaceable and not survives([]) and survives(replaceable)
    kept = minimal_subset(replaceable, survives) if needed else []
    remains = ["The operators, their attributes, and the shapes and types of their tensors."]
    if structural:
        remains.append(f"Small integer tensors, such as axes and sizes: {', '.join(structural)}.")
    remains += [
        f"Your own values in {name} ({show_shape(values[name].shape)}): the failure needs them."
        for name in kept
    ]
    if len(kept) < len(replaceable):
        remains.append("The order of magnitude and the sign of the values that were replaced.")
    return _synthetic(reproducer, set(replaceable) - set(kept)), remains


def _values(reproducer: Reproducer) -> dict[str, np.ndarray]:
    """A tensor inside an attribute has no name, so it goes by its position."""
    weights = {
        tensor.name or f"constant {position}": numpy_helper.to_array(tensor)
        for position, tensor in enumerate(all_tensors(reproducer.model.graph))
    }
    return {**reproducer.feeds, **weights}


def _is_structural(value: np.ndarray) -> bool:
    return value.dtype.kind in "iub" and value.size <= _MOST_STRUCTURAL_INTEGERS


def _synthetic(reproducer: Reproducer, names: Collection[str]) -> Reproducer:
    values = _values(reproducer)
    fresh = {name: _like(values[name], seed) for seed, name in enumerate(values) if name in names}
    model = reproducer.copy()
    for position, tensor in enumerate(all_tensors(model.graph)):
        if (value := fresh.get(tensor.name or f"constant {position}")) is not None:
            tensor.CopyFrom(numpy_helper.from_array(value, tensor.name))
    feeds = {name: fresh.get(name, value) for name, value in reproducer.feeds.items()}
    return Reproducer(model, feeds, reproducer.profiles)


def _like(value: np.ndarray, seed: int) -> np.ndarray:
    rng = np.random.default_rng(seed)
    if value.dtype.kind == "O":
        return np.full(value.shape, "text", object)
    wide = convert(value, np.float64)
    peak = largest_magnitude(wide)
    scale = 10.0 ** np.floor(np.log10(peak)) if peak else 1.0
    low = -scale if (wide < 0).any() else 0
    if is_float(value.dtype):
        return np.asarray(rng.uniform(low, scale, value.shape)).astype(value.dtype)
    return np.asarray(rng.integers(int(low), int(scale) + 1, value.shape)).astype(value.dtype)
