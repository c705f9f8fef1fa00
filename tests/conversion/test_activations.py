"""An activation has one type throughout, on the engine where that is faster."""

from pathlib import Path

import numpy as np
import onnx
import pytest

from bisect_trt.conversion.activations import whole_activations
from bisect_trt.conversion.kept import Reason, in_float32
from bisect_trt.graph.index import Graph
from tests.conversion.support import model_of, normal
from tests.support import ON_ORT

GELU = "d = Div(h, root)  e = Erf(d)  a = Add(e, one)  m = Mul(h, a)  z = Mul(m, half)"
CUBIC = "c = Pow(h, three)  s = Add(h, c)  t = Tanh(s)  k = Mul(h, half)  z = Mul(k, t)"


def with_activation(body):
    text = f"""g (float[4,8] x) => (float[4,8] y)
        <float root = {{1.4142}}, float one = {{1}}, float half = {{0.5}}, float three = {{3}}> {{
        p = MatMul(x, w)  h = Add(p, bias)  {body}  gated = Mul(z, x)  y = MatMul(gated, w) }}"""
    return model_of(text, w=normal(8, 8, scale=0.3), bias=normal(8, seed=1))


@pytest.mark.parametrize(
    ("body", "wide", "expected"),
    [
        (GELU, "", "d e a m z"),
        (CUBIC, "c", "c s t k z"),
        (CUBIC, "", ""),
        (CUBIC, "h gated", "h gated"),
        ("e = Erf(h)  r = Relu(h)  b = Add(r, bias)  z = Mul(e, b)", "", "e"),
        ("e = Erf(half)  z = Mul(h, e)", "", ""),
    ],
)
def test_an_activation_with_a_node_in_fp32_is_in_fp32_throughout(body, wide, expected):
    graph = Graph(with_activation(body), Path())
    kept = in_float32(wide.split(), Reason.RANGE)
    kept |= whole_activations(graph, range(len(graph.nodes)), kept, {})
    assert kept.names == set(expected.split())
    assert {name for name, why in kept.wide.items() if why is Reason.RANGE} == set(wide.split())


@pytest.fixture
def fix(command, tmp_path):
    onnx.save(with_activation(GELU), tmp_path / "m.onnx")
    np.save(tmp_path / "x.npy", normal(4, 8))
    flags = ("-i", "x.npy", "--fp16", "--allow-unverified", "-o", "f.onnx")
    return lambda *more: command("fix", "m.onnx", *flags, *more, CUDA_VISIBLE_DEVICES="")


@pytest.mark.builder
def test_on_tensorrt_rtx_a_gelu_is_written_in_fp32_and_asks_for_no_older_flags(fix, tmp_path):
    result = fix()
    assert "5 nodes for speed" in result.text and not result.json["fix"]["older_flags"]
    written = Graph(onnx.load(tmp_path / "f.onnx"), tmp_path)
    types = {node.name: written.element_type(node.output[0]) for node in written.nodes}
    assert {types[name] for name in "deamz"} == {onnx.TensorProto.FLOAT}
    assert {types[name] for name in ("p", "h", "gated", "y")} == {onnx.TensorProto.FLOAT16}


def test_an_engine_on_which_it_was_not_measured_keeps_its_gelu_in_fp16(fix):
    found = fix(*ON_ORT).json["fix"]
    assert found["converted_to"] == "FP16" and not found["float32_nodes"]
