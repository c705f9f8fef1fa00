"""What the reference is asked, and what it answers."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Protocol

import numpy as np

from bisect_trt.experiment import Experiment, Shape
from bisect_trt.numerics.envelope import Envelope


@dataclass(frozen=True)
class Fact:
    """What is cheap to remember of every tensor."""

    shape: Shape
    dtype: str
    values: Shape | None = None  # If it is a few integers, as a shape is.
    peak: float = 0.0  # The largest finite magnitude, when ranges were asked for.
    noise: float = 0.0  # Its envelope's bulk, when ranges and rounded runs were.


@dataclass(frozen=True)
class Gap:
    """A node that the reference could not compute."""

    reason: str
    invalid: bool  # The node cannot take these inputs, rather than lacking an implementation.


@dataclass(frozen=True, eq=False)
class Evaluation:
    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    envelopes: Mapping[str, Envelope] = field(default_factory=dict)
    facts: Mapping[str, Fact] = field(default_factory=dict)
    gaps: Mapping[str, Gap] = field(default_factory=dict)  # By node name.
    substituted: tuple[str, ...] = ()  # Nodes computed by ONNX's evaluator, for want of a kernel.


@dataclass(frozen=True)
class Question:
    rounded_runs: int = 0  # For the envelope.
    narrow: bool = False  # Hold every result to its own number format, range included.
    ranges: bool = False


class Reference(Protocol):
    def __call__(self, experiment: Experiment, question: Question) -> Evaluation:
        """Computes in FP32 or better. Outputs that lie behind a gap are left out."""
