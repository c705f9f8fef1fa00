import numpy as np
import pytest

from tests.fix.equivalence import assert_equivalent, op_types


@pytest.mark.parametrize("shape", ["n,3", "n,3,4,5"])
def test_it_becomes_primitives(shape):
    text = f"""g (float[{shape}] x, float[3] s, float[3] b, float[3] m, float[3] v)
        => (float[] y) {{ y = BatchNormalization(x, s, b, m, v) }}"""
    changed = assert_equivalent("batch_norm", text, v=np.array([0.5, 1, 4], np.float32))
    assert "BatchNormalization" not in op_types(changed)
