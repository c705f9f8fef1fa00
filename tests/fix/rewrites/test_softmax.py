import pytest

from tests.fix.equivalence import assert_equivalent, op_types


@pytest.mark.parametrize("op_type", ["Softmax", "LogSoftmax"])
@pytest.mark.parametrize(("opset", "axis"), [(11, ""), (13, "<axis=0>"), (21, "")])
def test_it_becomes_primitives(op_type, opset, axis):
    text = f"g (float[n,3,5] x) => (float[] y) {{ y = {op_type}{axis}(x) }}"
    assert op_type not in op_types(assert_equivalent("softmax", text, opset))
