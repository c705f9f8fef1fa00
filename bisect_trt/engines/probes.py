"""Tiny models that show where an engine rounds, and to how many bits."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from pathlib import Path

import numpy as np
import onnx.parser
from onnx import numpy_helper

from bisect_trt.core.experiment import BuildConfig, EngineInfo, Experiment, Oracle, Outcome, Status
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Rounding
from bisect_trt.thresholds import MOST_TRUSTED_BITS

# The products are large enough for tensor cores, which builders do not use on tiny ones.
_MODEL = """<ir_version: 8, opset_import: ["": 13]>
probes (float[128, 128] rows, float[1, 32, 16, 16] image)
    => (float[128, 128] MatMul, float[1, 32, 14, 14] Conv, float[128, 128] others) {
  MatMul = MatMul(rows, matrix)
  Conv = Conv(image, filters)
  bent = Tanh(rows)  gate = Sigmoid(rows)  both = Mul(bent, gate)  grown = Exp(both)
  mean = ReduceMean<axes = [1]>(grown)  root = Sqrt(mean)  ratio = Div(grown, root)
  sum = Add(ratio, rows)  others = Softmax(sum)
}"""
_HALF_MODEL = """<ir_version: 8, opset_import: ["": 13]>
probe (float16[128, 1024] rows) => (float16[128, 128] MatMul) { MatMul = MatMul(rows, matrix) }"""
# Rounding the result to FP16 errs by 2.1e-4, and adding up 1,024 terms in FP16 by about 1e-3.
_OF_A_WIDE_SUM = 3e-4
# Rounding two operands to nearest errs by this much of their last bit. Truncating shrinks by more.
_TWO_ROUNDINGS = 0.3


def probe_rounding(
    oracle_of: Callable[[Graph], Oracle], engine: EngineInfo, config: BuildConfig
) -> Rounding:
    """An engine that fails the probes keeps to `float32_bits` throughout."""
    rng = np.random.default_rng(0)
    shapes = (128, 128), (1, 32, 16, 16), (128, 128), (32, 32, 3, 3)
    rows, image, matrix, filters = (rng.standard_normal(shape, np.float32) for shape in shapes)
    weights, feeds = {"matrix": matrix, "filters": filters}, {"rows": rows, "image": image}
    outcome = _run(oracle_of, _MODEL, weights, feeds, config)
    right = _right_values(*(each.astype(np.float64) for each in (rows, image, matrix, filters)))
    if outcome.status is not Status.RAN or not _same_shapes(right, outcome.tensors):
        return Rounding()

    bits, shrinks = {}, {}
    for name, value in right.items():
        error = outcome.tensors[name].astype(np.float64) - value
        size = float(np.nan_to_num(np.linalg.norm(error) / np.linalg.norm(value), nan=1, posinf=1))
        bits[name] = min(round(math.log2(_TWO_ROUNDINGS / max(size, 1e-9))), MOST_TRUSTED_BITS)
        shrinks[name] = -np.vdot(error, value) / np.vdot(value, value) > size / 2
    products = ("MatMul", "Conv")
    truncating = tuple(n for n in products if shrinks[n] and bits[n] < MOST_TRUSTED_BITS)
    if config.tf32 and not engine.repeatable_builds:
        # A builder that times its kernels may pick any kind for a product of another size.
        return Rounding(0, bits["others"], products)
    return Rounding(min(bits[name] for name in products), bits["others"], truncating)


def probe_wide_sums(
    oracle_of: Callable[[Graph], Oracle], engine: EngineInfo, config: BuildConfig
) -> bool:
    """Whether an FP16 MatMul is added up in FP32. A builder that times kernels may do either."""
    if not engine.repeatable_builds:
        return False
    rng = np.random.default_rng(0)
    rows, matrix = (rng.standard_normal(s).astype(np.float16) for s in ((128, 1024), (1024, 128)))
    outcome = _run(oracle_of, _HALF_MODEL, {"matrix": matrix}, {"rows": rows}, config)
    right = rows.astype(np.float64) @ matrix.astype(np.float64)
    if outcome.status is not Status.RAN or not _same_shapes({"MatMul": right}, outcome.tensors):
        return False
    error = np.linalg.norm(outcome.tensors["MatMul"].astype(np.float64) - right)
    return bool(error < _OF_A_WIDE_SUM * np.linalg.norm(right))


def _run(
    oracle_of: Callable[[Graph], Oracle],
    text: str,
    weights: Mapping[str, np.ndarray],
    feeds: Mapping[str, np.ndarray],
    config: BuildConfig,
) -> Outcome:
    model = onnx.parser.parse_model(text)
    model.graph.initializer.extend(numpy_helper.from_array(v, name) for name, v in weights.items())
    for node in model.graph.node:
        node.name = f"probe/{node.output[0]}"
    graph = Graph(model, Path())
    nodes = frozenset(range(len(graph.nodes)))
    return oracle_of(graph)(Experiment(nodes, graph.outputs, feeds, config=config))


def _right_values(
    rows: np.ndarray, image: np.ndarray, matrix: np.ndarray, filters: np.ndarray
) -> dict[str, np.ndarray]:
    windows = np.lib.stride_tricks.sliding_window_view(image, (3, 3), (2, 3))
    grown = np.exp(np.tanh(rows) / (1 + np.exp(-rows)))
    odds = np.exp(grown / np.sqrt(grown.mean(1, keepdims=True)) + rows)
    return {
        "MatMul": rows @ matrix,
        "Conv": np.einsum("nchwij,mcij->nmhw", windows, filters, optimize=True),
        "others": odds / odds.sum(1, keepdims=True),
    }


def _same_shapes(right: Mapping[str, np.ndarray], given: Mapping[str, np.ndarray]) -> bool:
    return all(name in given and given[name].shape == right[name].shape for name in right)
