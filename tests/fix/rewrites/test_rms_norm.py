import pytest

from tests.fix.equivalence import assert_equivalent, op_types


@pytest.mark.parametrize(("axis", "size"), [(-1, "5"), (1, "3,5")])
def test_it_becomes_primitives(axis, size):
    text = f"""g (float[n,3,5] x, float[{size}] s) => (float[] y) {{
        y = RMSNormalization<axis={axis}>(x, s) }}"""
    assert "RMSNormalization" not in op_types(assert_equivalent("rms_norm", text, 23))
