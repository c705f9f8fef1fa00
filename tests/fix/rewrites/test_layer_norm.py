import numpy as np
import pytest

from tests.fix.equivalence import assert_equivalent, op_types
from tests.fix.properties import Node, Weight, assert_holds, assert_passes_suite, floats, pick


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


def draw(rng):
    x, axis = floats(rng, 2, 3, 5), pick(rng, -1, 1)
    inputs = [x, *(Weight(floats(rng, *x.shape[axis:])) for _ in range(2))]
    outputs = (True, pick(rng, False, True), True)
    return Node("LayerNormalization", inputs, {"axis": axis}, outputs, fixed_axes={(0, 1), (0, 2)})


def test_the_mean_and_the_inverse_deviation_are_given_too():
    assert_holds("layer_norm", draw, 4)
    assert_passes_suite("layer_norm", "layernormalization")
