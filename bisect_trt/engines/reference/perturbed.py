"""Runs one node again for each perturbed run: rounded as the engine may, or with ties pushed."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto

from bisect_trt.engines.reference import bodies as inside
from bisect_trt.engines.reference.exact_ties import with_itself
from bisect_trt.engines.reference.kernels import Kernel
from bisect_trt.engines.reference.stored import LazyWeight, apply, loaded, to_float32
from bisect_trt.graph.index import Graph, all_nodes, bodies
from bisect_trt.graph.quantise_ops import QUANTISING
from bisect_trt.graph.types import LOW_FLOATS, PRECISION_TYPES, numpy_type
from bisect_trt.numerics import noise
from bisect_trt.numerics.chunks import chunks
from bisect_trt.numerics.contenders import is_unordered, ranked_axis
from bisect_trt.numerics.evaluation import Question
from bisect_trt.numerics.rounding import MANTISSA_BITS, jitter, name_of, round_mantissa
from bisect_trt.thresholds import HALF_SUM_TERMS, MOST_TRUSTED_BITS

LOST = object()  # A perturbed run could not compute this.
_LARGE_WEIGHT = 1 << 20
_ROUNDINGS_OF_A_LARGE_WEIGHT = 3  # The runs share them, since each costs a pass over the weight.
_PUSHED_BITS = 3  # Ties in a body cannot be pushed one by one, so it rounds eight times as hard.
_MOST_LOST_BITS = 3  # With one more, a fault of 5% would pass.
_BITS_OF_A_QUOTIENT = 21  # An engine may multiply by the reciprocal, and so round twice in FP32.
Lanes = list[Any]
Keep = Callable[[Any], Any]  # Gives the value back, spilled if there is no room for it.


@dataclass(frozen=True)
class Formats:
    """How many bits the candidate keeps of each tensor that a node reads or writes."""

    graph: Graph
    retyped: Mapping[str, int]  # The nodes that compute in another type than the model's.
    precision: str
    float32_bits: int
    question: Question

    def type_of(self, index: int, tensor: str) -> int:
        return self.retyped.get(self.graph.nodes[index].name) or self.graph.element_type(tensor)

    def bits(self, index: int, tensor: str, probed: int) -> int:
        element = self.type_of(index, tensor)
        if any(bodies(self.graph.nodes[index])) and self.precision:
            element = PRECISION_TYPES[self.precision]
        own = MANTISSA_BITS[numpy_type(element).name] if element in LOW_FLOATS else 23
        return min(own, max(self.float32_bits, probed))

    def of_input(self, index: int, name: str, lanes: Lanes) -> int:
        """Zero where the node reads the tensor as it is."""
        node = self.graph.nodes[index]
        is_size = node.op_type in ("Resize", "Upsample") and name != node.input[0]
        if not is_wide_float(lanes[0]) or is_size:
            return 0
        lowered = self.retyped.get(node.name) in LOW_FLOATS and len(lanes) == 1
        product = node.op_type in noise.PRODUCTS or node.op_type in noise.HOLD_PRODUCTS
        if node.op_type == "Gemm" and name not in node.input[:2]:
            product = False  # Its bias is added to the sum, and passes no tensor core.
        return self.bits(index, name, self.question.rounding.operands) if lowered or product else 0

    def adds_up_in_fp16(self, index: int) -> bool:
        node = self.graph.nodes[index]
        if node.op_type not in noise.PRODUCTS or self.float32_bits >= MOST_TRUSTED_BITS:
            return False
        if noise.PRODUCTS[node.op_type] == "MatMul" and self.question.rounding.wide_sums:
            return False
        return self.type_of(index, node.output[0]) == TensorProto.FLOAT16

    def lost_in_sums(self, index: int, inputs: list[Lanes]) -> int:
        """Bits that a product loses by adding up in FP16, as if it had been given fewer."""
        node = self.graph.nodes[index]
        values = dict(zip(self.graph.reads[index], lane(inputs, 0), strict=True))
        terms = noise.terms_of(node, [values[name].shape for name in node.input if name])
        return min(int(math.log(max(terms / HALF_SUM_TERMS, 1), 4)), _MOST_LOST_BITS)

    def of_inner_steps(self, index: int, inputs: list[Lanes]) -> dict[int, int]:
        """By operand: the bits to jitter it at, for a node that rounds on the way to its result.

        Rounding would not show that, since it does not move an exact operand that fits its type.
        """
        node = self.graph.nodes[index]
        if node.op_type in QUANTISING and len(inputs[0]) == 1 and is_wide_float(inputs[0][0]):
            return {0: self.bits(index, node.input[0], _BITS_OF_A_QUOTIENT)}
        if self.adds_up_in_fp16(index) and all(len(lanes) == 1 for lanes in inputs[:2]):
            for slot, (value,) in enumerate(inputs[:2]):
                if not (self.lost_in_sums(index, inputs) or is_integral(loaded(value))):
                    return {slot: MANTISSA_BITS["float16"]}
        return {}

    def of_output(self, index: int, name: str, exact: Any) -> int:
        node = self.graph.nodes[index]
        if not is_wide_float(exact) or node.op_type in noise.EXACT_OPS or any(bodies(node)):
            return 0
        product = node.op_type in noise.PRODUCTS
        if self.type_of(index, name) not in LOW_FLOATS and not product:
            # Sizes, positions and indices are often computed in FP32, and there they are exact.
            if index in self.graph.derived or node.op_type == "Cast" or is_integral(exact):
                return 0
        plain = product or node.op_type in noise.ORDINARY_OPS
        return self.bits(index, name, self.question.rounding.results if plain else 0)


def handed_over(formats: Formats, name: str, value: Any, keep: Keep) -> Lanes:
    """A fused reader may have had more digits than the engine gave out."""
    if not is_wide_float(value) or is_integral(value):
        return [value]
    index, question = formats.graph.producer[name], formats.question
    bits = formats.bits(index, name, question.rounding.results)
    runs = range(question.rounded_runs)
    return [value, *(keep(jitter(value, bits, index + run)) for run in runs)]


def perturbed_runs(
    formats: Formats, index: int, kernel: Kernel, inputs: list[Lanes], exact: list[Any], keep: Keep
) -> list[list[Any]]:
    """The node's results in each rounded run, and then in two pushed runs if there are any."""
    trials = formats.question.rounded_runs
    node = _PerturbedNode(formats, index, kernel, inputs, exact, keep)
    if not (node.inputs_vary or node.unordered or any(node.output_bits)):
        return []
    runs = [node.rounded_run(run) for run in range(1, trials + 1)]
    if node.decides or node.unordered or any(len(lanes) > trials + 1 for lanes in inputs):
        runs += [node.pushed_run(trials + 1, 1), node.pushed_run(trials + 2, -1)]
    if formats.question.handed_over:
        if (fixed := with_itself(formats.graph, index, lane(inputs, 0))) is not None:
            return [[np.where(fixed, exact[0], r[0])] if _like(r[0], fixed) else r for r in runs]
    return runs


class _PerturbedNode:
    """Runs one node as a healthy engine might: rounded, or with near ties pushed either way."""

    def __init__(
        self,
        formats: Formats,
        index: int,
        kernel: Kernel,
        inputs: list[Lanes],
        exact: list[Any],
        keep: Keep,
    ) -> None:
        self._formats, self._index, self._kernel = formats, index, kernel
        self._inputs, self._exact, self._keep = inputs, exact, keep
        self._node, self._reads = formats.graph.nodes[index], formats.graph.reads[index]
        reads = zip(self._reads, inputs, strict=True)
        writes = zip(formats.graph.writes[index], exact, strict=True)
        self._input_bits = [formats.of_input(index, *pair) for pair in reads]
        self.output_bits = [formats.of_output(index, *pair) for pair in writes]
        if formats.adds_up_in_fp16(index):
            # Terms of both signs err as their operands do, and terms of one sign as their sum does.
            lost = formats.lost_in_sums(index, inputs)
            self._input_bits[:2] = [max(bits - lost, 0) for bits in self._input_bits[:2]]
            self.output_bits = [max(bits - lost, 0) for bits in self.output_bits]
        self._jitter_bits = formats.of_inner_steps(index, inputs)
        self.inputs_vary = (
            any(len(lanes) > 1 for lanes in inputs)
            or any(self._input_bits)
            or bool(self._jitter_bits)
        )
        self.unordered = is_unordered(self._node)
        self.decides = self.inputs_vary and noise.decides(self._node, exact[0])
        product = noise.PRODUCTS.get(self._node.op_type)
        self._truncates = product in formats.question.rounding.truncating
        self._large_weights: dict[int, tuple[int, np.ndarray]] = {}  # By slot: a run, its value.
        self._read: list[list[Any]] = []  # The operands of each rounded run, if the node decides.

    def rounded_run(self, run: int) -> list[Any]:
        values = [
            self._operand(slot, value, run) for slot, value in enumerate(lane(self._inputs, run))
        ]
        if self.decides:
            values = [self._keep(value) for value in values]
            self._read.append(values)
        results = self._exact
        if self.inputs_vary:
            results = attempt(self._kernel, values, len(self._exact))
        del values
        pairs = enumerate(zip(results, self.output_bits, strict=True), 8)
        return [self._keep(self._rounded(value, bits, run, slot)) for slot, (value, bits) in pairs]

    def pushed_run(self, run: int, sign: int) -> list[Any]:
        values = [
            self._pushed(slot, value, sign) for slot, value in enumerate(lane(self._inputs, run))
        ]
        results = attempt(self._kernel, values, len(self._exact))
        if self.unordered and LOST is not results[0]:
            results = _in_another_order(self._node, results, sign)
        return [self._keep(result) for result in results]

    def _rounded(self, value: Any, bits: int, run: int, slot: int, *, cut: bool = False) -> Any:
        if not bits or not isinstance(value, np.ndarray | LazyWeight):
            return value
        if isinstance(value, LazyWeight) and value.fits(bits):
            return value
        seed = (self._index * 64 + run) * 16 + slot if run > 1 else None
        return apply(_truncated if cut and run == 2 else round_mantissa, value, bits, seed)

    def _operand(self, slot: int, value: Any, run: int) -> Any:
        index, bits = self._index, self._input_bits[slot]
        cut = self._truncates and self._formats.type_of(index, self._reads[slot]) not in LOW_FLOATS
        if slot in self._jitter_bits:
            value = self._rounded(value, bits, run, slot)
            return apply(jitter, value, self._jitter_bits[slot], index + run)
        is_large = isinstance(value, np.ndarray) and value.size > _LARGE_WEIGHT
        if len(self._inputs[slot]) > 1 or not is_large:
            return self._rounded(value, bits, run, slot, cut=cut)
        run, shared = min(run, _ROUNDINGS_OF_A_LARGE_WEIGHT), self._large_weights
        if slot not in shared or shared[slot][0] != run:
            shared[slot] = run, self._keep(self._rounded(value, bits, run, slot, cut=cut))
        return shared[slot][1]

    def _pushed(self, slot: int, value: Any, sign: int) -> Any:
        exact = self._inputs[slot][0]
        if not self.decides or not _like(value, exact):
            return value
        others = [run[slot] for run in self._read if _like(run[slot], value)]
        shift = noise.push(self._node, slot, exact, others, value)
        return np.asarray(value + sign * shift, value.dtype) if np.any(shift) else value


def _truncated(array: np.ndarray, bits: int, seed: int | None) -> np.ndarray:
    return round_mantissa(array, bits, seed, truncate=True)


def _in_another_order(node: onnx.NodeProto, results: list[Any], sign: int) -> list[Any]:
    """An unsorted TopK may give any order. Of these two, one moves each row, and one moves far."""
    axis = ranked_axis(node)
    return [np.flip(each, axis) if sign > 0 else np.roll(each, 1, axis) for each in results]


def runs_of_bodies(
    formats: Formats,
    index: int,
    node: onnx.NodeProto,
    run: Callable[[onnx.NodeProto, Mapping[str, Any]], list[Any]],
    inputs: list[Lanes],
) -> list[list[Any]]:
    """The same for an If, Loop or Scan. `run` computes a node from values by name."""
    graph, question = formats.graph, formats.question
    reads, trials = graph.reads[index], question.rounded_runs
    rounding = inside.with_rounding(
        node, dict(zip(reads, lane(inputs, 0), strict=True)), graph.model
    )
    operands, results = (
        min(formats.bits(index, name, probed) for name in (*reads, *graph.writes[index]))
        for probed in (question.rounding.operands, question.rounding.results)
    )
    decides = any(noise.may_decide(inner) for inner in all_nodes([node]))
    pushed = decides or any(len(lanes) > trials + 1 for lanes in inputs)
    runs = []
    count = trials + 2 if pushed else trials
    for number in range(1, count + 1):
        fewer = _PUSHED_BITS if number > trials else 0
        given = dict(zip(reads, lane(inputs, number), strict=True))
        given.update(inside.settings(operands - fewer, results - fewer, number))
        runs.append(run(rounding if decides or not fewer else node, given))
    return runs


def lane(inputs: Sequence[Lanes], number: int) -> list[Any]:
    return [lanes[number] if number < len(lanes) else lanes[0] for lanes in inputs]


def attempt(kernel: Kernel, values: Sequence[Any], count: int) -> list[Any]:
    if not any(value is LOST for value in values):
        with contextlib.suppress(Exception):
            return [widen(result) for result in kernel(values)]
    return [LOST] * count


def widen(value: Any) -> Any:
    if isinstance(value, np.ndarray) and value.dtype.kind == "U":
        return value.astype(object)
    narrow = isinstance(value, np.ndarray) and name_of(value.dtype) in MANTISSA_BITS
    return to_float32(value) if narrow else value


def is_wide_float(value: Any) -> bool:
    return isinstance(value, LazyWeight) or (
        isinstance(value, np.ndarray) and value.dtype.char in "fd"
    )


def is_integral(array: np.ndarray) -> bool:
    first = [array.reshape(-1)[:8]]  # These nearly always tell.
    return all((part == np.rint(part)).all() for (part,) in chain([first], chunks(array)))


def _like(value: Any, other: Any) -> bool:
    return isinstance(value, np.ndarray) and value.shape == getattr(other, "shape", None)
