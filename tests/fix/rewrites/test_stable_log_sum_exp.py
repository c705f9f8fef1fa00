import numpy as np
import pytest

from tests.fix.equivalence import assert_equivalent, op_types


@pytest.mark.parametrize(
    ("opset", "node"),
    [
        (21, "ReduceLogSumExp(x, axes)"),
        (21, "ReduceLogSumExp<keepdims=0>(x, axes)"),
        (21, "ReduceLogSumExp<keepdims=0>(x)"),
        (13, "ReduceLogSumExp<keepdims=0, axes=[1]>(x)"),
    ],
)
def test_large_and_masked_rows_survive(opset, node):
    text = f"g (float[3,3] x) => (float[] y) <int64[1] axes = {{1}}> {{ y = {node} }}"
    x = np.array([[1, 2, 3], [0, 500, -np.inf], [-np.inf] * 3], np.float32)
    exact = np.logaddexp.reduce(x, None if "axes" not in node else 1, keepdims="=0" not in node)
    changed = assert_equivalent("stable_log_sum_exp", text, opset, original=lambda *_: [exact], x=x)
    assert "ReduceMax" in op_types(changed)
