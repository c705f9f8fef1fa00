"""Healthy models whose types or rounding are special on TensorRT-RTX. They need a GPU to agree."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx import helper

from tests.diagnose.scripted import model_of, normal

HALF = "g (float16[{0}] x) => (float16[{1}] y) {{ m = MatMul(x, w)  y = Tanh(m) }}"


def half_sum(terms, size):
    weight = (normal(terms, 64) / np.sqrt(terms)).astype(np.float16)
    model = model_of(HALF.format(f"128, {terms}", "128, 64"), w=weight)
    return model, (size * normal(128, terms, seed=1)).astype(np.float16)


def modelopt_fp8():
    pair = "{0}q = trt.TRT_FP8QuantizeLinear({0}, s)  {0}d = trt.TRT_FP8DequantizeLinear({0}q, s)"
    body = f"{pair.format('x')}  {pair.format('w')}  m = MatMul(xd, wd)  y = Tanh(m)"
    text = f"g (float[32, 64] x) => (float[32, 64] y) {{ {body} }}"
    model = model_of(text, w=(64, 64), s=np.float32(0.01))
    model.opset_import.append(helper.make_opsetid("trt", 1))
    return model, normal(32, 64)


def half_pairs():
    text = """g (float16[64, 256] x) => (float16[64, 256] y) {
        q = QuantizeLinear(x, s, zero)  y = DequantizeLinear(q, s, zero) }"""
    model = model_of(text, s=np.float16(5 / 127), zero=np.int8(0))
    return model, normal(64, 256, dtype=np.float16)


def fp4_codes():
    text = """g (float[32, 64] x) => (float4e2m1[32, 64] y) {
        t = Tanh(x)  y = QuantizeLinear<axis = 1, block_size = 16>(t, s, zero) }"""
    zero = np.zeros((32, 4), ml_dtypes.float4_e2m1fn)
    model = model_of(text, s=np.full((32, 4), 0.2, np.float32), zero=zero)
    model.opset_import[0].version, model.ir_version = 23, 11
    return model, normal(32, 64)


def input_as_output():
    text = "g (float[4, 8] x) => (float[4, 8] x, float[4, 8] y) { y = Tanh(x) }"
    return model_of(text), normal(4, 8)


CASES = {
    "short sum of large terms": lambda: half_sum(64, 40),
    "very short sum": lambda: half_sum(32, 40),
    "sum just short of losing a bit": lambda: half_sum(176, 40),
    "long sum": lambda: half_sum(8192, 1),
    "ModelOpt's FP8 pairs": modelopt_fp8,
    "a quantiser with an FP16 scale": half_pairs,
    "FP4 codes": fp4_codes,
    "an input that is an output": input_as_output,
}


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
def test_it_agrees(command, tmp_path, name):
    model, x = CASES[name]()
    onnx.save(model, tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", x)
    result = command("run", "m.onnx", "--input", "x.npy", "--no-journal")
    assert result.json["verdict"] == "agree", result.out
