"""Overflow inside one operator, and masks that only look like an overflow."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from bisect_trt.core.experiment import BuildConfig
from bisect_trt.engines.custom import CustomEngine
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, named, parse


def total(x, keepdims=True):
    return np.cumsum(x, -1, dtype=x.dtype).take([-1] if keepdims else -1, -1)


def layer_norm(x, scale):
    centred = x - total(x / 32)
    return centred / np.sqrt(total(centred * centred) / 32) * scale


# The node, the size of its input, and a kernel that keeps every inner value in its input's type.
KERNELS = {
    "Einsum": ('<equation="ab,bc,c->ac">(a, w, tiny)', 300, lambda x, w, z: x @ w * z),
    "LayerNormalization": ("(a, tiny)", 300, layer_norm),
    "LpNormalization": ("(a)", 300, lambda x: x / np.sqrt(total(x * x))),
    "ReduceL2": ("(a, last)", 300, lambda x, axes: np.sqrt(total(x * x))),
    "ReduceMean": ("(a, last)", 9000, lambda x, axes: total(x) / 32),
    "Softplus": ("(a)", 9, lambda x: np.log1p(np.exp(x))),
}


class InHalf:
    """ONNX's evaluator, which really computes in FP16, with one kernel of ours."""

    def __init__(self, op_type, kernel):
        def run(self, *inputs, **attributes):
            with np.errstate(all="ignore"):
                return (kernel(*inputs).astype(inputs[0].dtype),)

        self.operator = type(op_type, (OpRun,), {"_run": run})

    def build(self, model):
        evaluator = ReferenceEvaluator(model, new_ops=[self.operator])
        return lambda feeds: evaluator.run(None, feeds)


def in_half(op_type, size, kernel):
    model = parse(
        "g (float[4,32] x) => (float[] y) <int64[1] last = {-1}> "
        f"{{ a = Abs(x)  inner = {op_type}{KERNELS[op_type][0]}  y = Neg(inner) }}"
    )
    rng = np.random.default_rng(0)
    for name, value in (("w", rng.random((32, 32)) * 100), ("tiny", np.full(32, 0.01))):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(value), name))
    feeds = {"x": np.float32(rng.standard_normal((4, 32)) * size)}
    engine = CustomEngine(InHalf(op_type, kernel))
    findings = simulate(model, feeds, engine, config=BuildConfig("fp16"))
    assert named(findings) == [["inner"]]
    return findings.findings[0]


@pytest.mark.parametrize("op_type", KERNELS)
def test_an_overflow_inside_an_operator_is_a_matter_of_precision(op_type):
    finding = in_half(op_type, *KERNELS[op_type][1:])
    assert (finding.kind, finding.cause, finding.proven) == ("precision", "overflow", True)
    assert finding.summary.startswith("A value inside inner passes 65504")


@pytest.mark.parametrize(
    ("size", "wrong"),
    [
        (300, lambda x: x.dtype == np.float16),
        (300, lambda x: x.dtype == np.float16 and x.max() > 10),
        (5, lambda x: x.dtype == np.float16 and x.max() > 10),
        (300, lambda x: x.max() > 500),
    ],
    ids=["always", "long before it overflows", "far from the limit", "in FP32 too"],
)
def test_a_kernel_that_is_simply_wrong_is_the_engines_fault(size, wrong):
    def kernel(x, axes):
        return np.linalg.norm(np.float32(x), axis=-1, keepdims=True) * (np.inf if wrong(x) else 1)

    assert in_half("ReduceL2", size, kernel).kind == "operator"


MASKS = {
    "at the limit": "off = Cast<to=10>(hidden)  mask = Mul(off, limit)",
    "cast from FP32": "wide = Mul(hidden, lowest)  mask = Cast<to=10>(wide)",
    "twice": "off = Cast<to=10>(hidden)  one = Mul(off, limit)  mask = Add(one, one)",
}


def without_gpu(mask, gain, hidden=(0, 0, 1, 1)):
    model = parse(f"""g (float16[4,4] x, float[4] hidden, float16 gain) => (float16[4,4] y)
        <float lowest = {{-3.4e38}}> {{ {MASKS[mask]}
        scores = MatMul(x, x)  masked = Add(scores, mask)  weights = Softmax(masked)
        large = Mul(weights, gain)  square = Mul(large, large)  y = Sqrt(square) }}""")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float16(-65504), "limit"))
    x = np.full((4, 4), 3, np.float16) * np.float16([1, 1, 1, -1])
    feeds = {"x": x, "hidden": np.float32(hidden), "gain": np.array(gain, np.float16)}
    engine = TamperedEngine()
    engine.info = type(engine.info)("builder", cannot_run="no GPU")
    engine.run = lambda feeds, experiment: engine.build(engine.builds[-1])
    return simulate(model, feeds, engine)


@pytest.mark.parametrize("mask", MASKS)
def test_a_mask_is_no_overflow_and_hides_none(mask):
    quiet = without_gpu(mask, gain=1)
    assert (quiet.findings, quiet.warnings) == ((), ())
    said = without_gpu(mask, gain=1000).summary
    assert said == "On sample, square reaches 2.5e+05; FP16 ends at 65504."


def test_a_mask_that_makes_a_whole_row_infinite_is_told_after_the_real_overflow():
    (finding,) = without_gpu("cast from FP32", gain=4000, hidden=(1, 1, 1, 1)).findings
    assert finding.message.startswith("square reaches") and len(finding.nodes) == 2
