"""Says in figures how a node exceeds the range or the digits of its number format."""

from __future__ import annotations

from collections.abc import Sequence

import ml_dtypes

from bisect_trt.diagnose.explain.describe import listing
from bisect_trt.diagnose.fault import Cause
from bisect_trt.numerics.rounding import largest_finite
from bisect_trt.trial import Trial

TITLES = {"float16": "FP16", "bfloat16": "BF16"}


def message(trial: Trial, cause: Cause) -> str:
    graph, value = trial.graph, cause.value
    node = graph.nodes[cause.node].name
    if cause.name == "saturation":
        clips = f"its range ends at {cause.limit:.3g}, so it clips {cause.share:.1%}"
        return f"{node} reads values up to {value:.3g}; {clips}"
    larger = f"rounding errors {value:,.0f} times larger"
    if cause.name == "cancellation":
        return f"{node} sums values that nearly cancel, which makes their {larger}"
    if cause.name == "amplification":
        return f"{node} makes its inputs' {larger}"
    if cause.dtype is None:
        return f"{node} needs more digits than its type has"
    title, end = TITLES[cause.dtype.name], f"{largest_finite(cause.dtype):.5g}"
    if cause.divisors:
        smaller = listing(f"{name} divided by {by}" for name, by in cause.divisors)
        right = f"it is right in FP32, and with {smaller}"
        return f"A value inside {node} passes {end}, where {title} ends: {right}"
    if cause.name == "overflow":
        subject = f"The input {cause.tensor}" if cause.tensor in graph.inputs else node
        return f"{subject} reaches {value:.3g}; {title} ends at {end}"
    if cause.name == "clamped constant":
        return f"{node} reads a constant of magnitude {value:.3g}, which {title} clamps to {end}"
    verb = "falls to" if cause.tensor in graph.writes[cause.node] else "reads values of"
    smallest = float(ml_dtypes.finfo(cause.dtype).smallest_normal)
    return f"{node} {verb} {value:.2g}; {title} loses digits below {smallest:.2g}"


def hidden_overflows(trial: Trial, causes: Sequence[Cause]) -> str:
    names = listing(trial.graph.nodes[cause.node].name for cause in causes)
    said = f"{message(trial, causes[0])}."
    if len(causes) > 1:
        said += f" {len(causes)} nodes overflow in all: {names}."
    if not trial.engine.cannot_run:
        said += " This engine hides it, but another build or an extra output may not."
    return said


def clamped_constants(trial: Trial, causes: Sequence[Cause]) -> str:
    count = f" ({len(causes)} nodes in all)" if len(causes) > 1 else ""
    advice = "That is harmless for a mask's fill value. Otherwise convert with `bisect-trt fix`."
    return f"{message(trial, causes[0])}{count}. {advice}"


def clipping(trial: Trial, cause: Cause, moved: float) -> str:
    return f"{message(trial, cause)}. Without that clipping, an output moves by {moved:.0%}."
