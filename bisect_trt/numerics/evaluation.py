"""What the reference is asked, and what it answers."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

import ml_dtypes
import numpy as np
import onnx

from bisect_trt.core.experiment import Experiment, Shape
from bisect_trt.numerics.envelope import Envelope


@dataclass(frozen=True)
class Fact:
    """What is cheap to remember of every tensor."""

    shape: Shape
    dtype: str
    values: Shape | None = None  # If it is a few integers, as a shape is.
    peak: float = 0.0  # The largest finite magnitude, when ranges were asked for.
    noise: float = 0.0  # Its envelope's bulk, when ranges and rounded runs were.
    nans: int = 0  # How many of its elements are NaN.
    typical: float = 0.0  # The mean magnitude of a few of its elements, if they are floats.

    @property
    def size(self) -> int:
        """In bytes, as the reference holds it."""
        return math.prod(self.shape) * np.dtype(getattr(ml_dtypes, self.dtype, self.dtype)).itemsize


@dataclass(frozen=True)
class Gap:
    """A node that the reference could not compute."""

    reason: str
    invalid: bool  # The node cannot take these inputs, rather than lacking an implementation.


@dataclass(frozen=True, eq=False)
class Evaluation:
    """The reference's answer to a question."""

    tensors: Mapping[str, np.ndarray] = field(default_factory=dict)
    envelopes: Mapping[str, Envelope] = field(default_factory=dict)
    facts: Mapping[str, Fact] = field(default_factory=dict)
    gaps: Mapping[str, Gap] = field(default_factory=dict)  # By node name.
    substituted: tuple[str, ...] = ()  # Nodes computed by ONNX's evaluator, for want of a kernel.
    runs: Sequence[Mapping[str, np.ndarray]] = ()  # The rounded runs' outputs, if asked for.


@dataclass(frozen=True)
class Rounding:
    """The mantissa bits that probes have shown an engine to keep in FP32. Zero if none have."""

    operands: int = 0  # Of what matrix products and convolutions read.
    results: int = 0  # Of what ordinary operators give.
    truncating: tuple[str, ...] = ()  # "MatMul" or "Conv", if it drops those bits without rounding.
    wide_sums: bool = False  # It was seen to add up an FP16 MatMul in FP32.


@dataclass(frozen=True)
class Question:
    """What the reference is to compute. The empty one asks for exact values alone."""

    rounded_runs: int = 0  # For the envelope.
    narrow: bool = False  # Hold every result to its own number format, range included.
    ranges: bool = False
    rounding: Rounding = Rounding()
    # What is fed in place of a node's result is the engine's own, and so is off by one rounding.
    handed_over: bool = False
    keep_runs: bool = False
    # If given, the only nodes for ONNX's evaluator. It is slow, and takes much that is invalid.
    substitutes: Sequence[str] | None = None
    # The rest go with `narrow`, to give the error that an engine would have.
    summed: Sequence[str] = ()  # Products in FP32 that read their operands in 16 bits.
    scaled: Sequence[str] = ()  # Products in FP32 that have only its range, and FP16's digits.
    half_sums: bool = False  # An FP16 product adds up in FP16.
    product_bits: int = 23  # What an FP32 product keeps of its operands.


class Reference(Protocol):
    def __call__(self, experiment: Experiment, question: Question) -> Evaluation:
        """Computes in FP32 or better. Outputs that lie behind a gap are left out."""


Tensors = Mapping[str, np.ndarray]
Run = Callable[[Tensors], Tensors]
# Given a model and the folder of its weights, gives what runs all of it on one sample.
WholeReference = Callable[[onnx.ModelProto, Path], Run]
