import numpy as np
import pytest

from tests.fix.equivalence import assert_equivalent, op_types, rewritten


@pytest.mark.parametrize(
    ("opset", "axis", "size", "inputs"), [(17, -1, "5", "x, s, b"), (21, 1, "3,5", "x, s")]
)
def test_it_becomes_primitives(opset, axis, size, inputs):
    text = f"""g (float[n,3,5] x, float[{size}] s, float[{size}] b) => (float[] y) {{
        y = LayerNormalization<axis={axis}>({inputs}) }}"""
    assert "LayerNormalization" not in op_types(assert_equivalent("layer_norm", text, opset))


def test_squares_of_fp16_are_taken_in_fp32():
    text = "g (float16[2,5] x, float16[5] s) => (float16[] y) { y = LayerNormalization(x, s) }"
    x = np.arange(10, dtype=np.float16).reshape(2, 5) * 900
    assert op_types(assert_equivalent("layer_norm", text, tolerance=2e-3, x=x))[-1] == "Cast"


def test_a_node_whose_statistics_are_used_is_left_alone():
    text = "g (float[2,5] x, float[5] s) => (float[] y) { y, mean = LayerNormalization(x, s) }"
    assert rewritten("layer_norm", text) is None
