"""TensorRT adds up the products of an FP16 convolution in FP16."""

import numpy as np
import pytest
from onnx import numpy_helper
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

from bisect_trt import thresholds
from bisect_trt.core.experiment import BuildConfig
from bisect_trt.engines.custom import CustomEngine
from tests.simulation.harness import simulate
from tests.support import named, parse


class HalfSums:
    """As a tensor core does: sixteen products at a time, onto a sum that is rounded each time."""

    def __init__(self, factor):
        self.factor = factor

    def build(self, model):
        factor = self.factor

        class Conv(OpRun):
            def _run(self, x, w, **_):
                rows = w[:, :, 0, 0].astype(np.float32)
                total = np.zeros((len(w), *x.shape[2:]), x.dtype)
                for start in range(0, x.shape[1], 16):
                    some = slice(start, start + 16)
                    products = np.tensordot(rows[:, some], x[0, some].astype(np.float32), 1)
                    total = (total + products).astype(x.dtype)
                return (total[None] * (factor if self.onnx_node.name == "long" else 1),)

        evaluator = ReferenceEvaluator(model, new_ops=[Conv])
        return lambda feeds: evaluator.run(None, feeds)


@pytest.mark.parametrize("terms", [768, 4608, 16384])
@pytest.mark.parametrize("factor", [1, 1.05])
def test_a_long_sum_in_fp16_is_rounding_and_hides_no_real_fault(terms, factor, monkeypatch):
    monkeypatch.setattr(thresholds, "REPEAT_SECONDS", 0.001)
    rng = np.random.default_rng(0)
    model = parse(
        f"""g (float[1,{terms},7,7] x) => (float[] y) {{
        long = Conv(x, w)  r = Relu(long)  short = Conv(r, v)  y = Tanh(short) }}"""
    )
    for name, shape in (("w", (32, terms, 1, 1)), ("v", (8, 32, 1, 1))):
        weight = rng.standard_normal(shape, np.float32) / np.float32(shape[1] ** 0.5)
        model.graph.initializer.append(numpy_helper.from_array(weight, name))
    feeds = {"x": rng.standard_normal((1, terms, 7, 7), np.float32)}
    findings = simulate(model, feeds, CustomEngine(HalfSums(factor)), config=BuildConfig("fp16"))
    told = [*named(findings), *(text for text in findings.warnings if "wrong" in text)]
    assert "long" in str(told) if factor != 1 else (findings.verdict, told) == ("agree", [])
