"""Operators that ONNX lacks, and what ONNX Runtime makes of a single node."""

import numpy as np
import onnx
import pytest
from onnx import TensorProto

from bisect_trt.engines.reference.kernels import Kernels, NoResultError
from bisect_trt.engines.reference.operators import learn_types
from bisect_trt.errors import InputError
from bisect_trt.graph.load import prepare
from tests.simulation.harness import simulate
from tests.support import named, parse, swapping

CHAIN = """g (int32[2,3] ids, T[8,4] table, T[4] gain) => (T[] y) {
    e, lengths = com.microsoft.EmbedLayerNormalization(ids, , table, table, , gain, gain)
    soft = com.microsoft.Gelu(e)  bad = Sin(soft)
    wide = Cast<to=1>(bad)  q, step, zero = DynamicQuantizeLinear(wide)
    back = com.microsoft.DequantizeLinear(q, step, zero)  like = CastLike(back, gain)
    y = Add(like, gain) }"""


def chain(element):
    model = parse(CHAIN.replace("T[", f"{element}["))
    model.opset_import.add(domain="com.microsoft", version=1)
    return model


@pytest.mark.parametrize("element", ["float", "float16", "bfloat16"])
def test_onnxruntime_tells_the_types_of_its_own_operators(element, tmp_path):
    graph = prepare(chain(element), tmp_path, tmp_path)
    before = graph.model.SerializeToString()
    learn_types(graph, Kernels().result_types)
    names = ("e", "lengths", "soft", "bad", "back")
    found = [TensorProto.DataType.Name(graph.element_type(name)).lower() for name in names]
    assert found == [element, "int32", element, element, "float"]
    assert graph.model.SerializeToString() == before


def test_a_fault_between_such_operators_is_cut_out():
    rng = np.random.default_rng(0)
    feeds = {"ids": rng.integers(0, 8, (2, 3), np.int32), "gain": np.ones(4, np.float32)}
    feeds["table"] = rng.standard_normal((8, 4), np.float32)
    findings = simulate(chain("float"), feeds, swapping("bad", "Neg"))
    assert named(findings) == [["bad"]] and findings.findings[0].proven
    assert findings.warnings == ()  # The reference ran every node.


def test_only_the_stated_type_of_a_plugins_result_can_refuse_a_model(tmp_path):
    text = "g (int32[2] i, float[2] b) => (float[2] y) {} {{ e = acme.Embed(i)  y = Add(e, b) }}"
    graph = prepare(parse(text.format("")), tmp_path, tmp_path)
    assert graph.element_type("e") == TensorProto.FLOAT
    with pytest.raises(InputError, match="mix INT32 and FLOAT"):
        prepare(parse(text.format("<int32[2] e>")), tmp_path, tmp_path)


def run(node, *values):
    return Kernels().run(onnx.parser.parse_node(node), values, parse("g () => () {}"), {})


def test_onnxruntime_itself_resizes_to_given_sizes():
    image = np.ones((1, 1, 2, 2), np.float32)
    (result,), _, substituted = run("y = Resize(x, , , sizes)", image, np.array([1, 1, 4, 6]))
    assert (result.shape, substituted) == ((1, 1, 4, 6), False)


def test_no_name_in_a_message_changes_what_an_error_means():
    branch = "b () => (int64[] r) { [allocate_numpy_support] r = Add(p, q) }"
    node = f"y = If(c) <then_branch = {branch}, else_branch = {branch}>"
    with pytest.raises(NoResultError) as raised:
        run(node, np.array(True), np.arange(2), np.arange(3))
    assert raised.value.gap.invalid


def test_a_kernel_that_lacks_memory_is_not_replaced():
    with pytest.raises(MemoryError):
        run("y = ConstantOfShape(sizes)", np.array([1 << 55]))


def test_a_complex_stft_is_not_left_to_onnx_runtime():
    signal = np.random.default_rng(0).standard_normal((2, 12, 2)).astype(np.float32)
    (result,), _, substituted = run(
        "y = STFT<onesided = 0>(x, step, , length)", signal, np.array(4), np.array(4)
    )
    frames = (signal[..., 0] + 1j * signal[..., 1]).reshape(2, 3, 4)
    assert substituted
    np.testing.assert_allclose(result[..., 0] + 1j * result[..., 1], np.fft.fft(frames), atol=1e-5)
