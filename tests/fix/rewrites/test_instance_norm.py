import pytest

from tests.fix.equivalence import assert_equivalent, op_types


@pytest.mark.parametrize(("opset", "shape"), [(11, "n,6,7"), (21, "n,6,3,5")])
def test_it_becomes_primitives(opset, shape):
    text = f"""g (float[{shape}] x, float[6] s, float[6] b) => (float[] y) {{
        y = InstanceNormalization<epsilon=0.1>(x, s, b) }}"""
    assert "InstanceNormalization" not in op_types(assert_equivalent("instance_norm", text, opset))
