import pytest

from tests.fix.equivalence import assert_equivalent, op_types
from tests.fix.properties import Node, Weight, assert_holds, floats, pick


@pytest.mark.parametrize(("axis", "size"), [(-1, "5"), (1, "3,5")])
def test_it_becomes_primitives(axis, size):
    text = f"""g (float[n,3,5] x, float[{size}] s) => (float[] y) {{
        y = RMSNormalization<axis={axis}>(x, s) }}"""
    assert "RMSNormalization" not in op_types(assert_equivalent("rms_norm", text, 23))


def draw(rng):
    x, axis = floats(rng, 2, 3, 5, dtype=pick(rng, "f4", "f2")), pick(rng, -1, 1)
    inputs = [x, Weight(floats(rng, *x.shape[axis:], dtype=x.dtype))]
    attributes = {"axis": axis, **pick(rng, {}, {"epsilon": 0.1})}
    return Node("SimplifiedLayerNormalization", inputs, attributes, fixed_axes={(0, 1), (0, 2)})


def test_onnx_runtimes_own_form_becomes_primitives_too():
    assert_holds("rms_norm", draw, 4)
