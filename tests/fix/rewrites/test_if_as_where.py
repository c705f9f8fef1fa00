import numpy as np
import pytest

from tests.fix.equivalence import assert_equivalent, op_types, rewritten


def model(other):
    return f"""g (float[n,3] x, float[m,3] z, bool flag) => (float[] y) {{ y = If(flag) <
        then_branch = a () => (float[] p) <float[3] w = {{1, 2, 3}}> {{ p = Add(x, w) }},
        else_branch = b () => (float[] q) {{ q = {other} }}> }}"""


@pytest.mark.parametrize("flag", [True, False])
def test_either_branch_is_picked(flag):
    text = model("Neg(x)").replace("m,3", "n,3")
    assert "If" not in op_types(assert_equivalent("if_as_where", text, flag=np.array(flag)))


@pytest.mark.parametrize("other", ["Neg(z)", "Softmax(x)"])
def test_branches_that_may_differ_in_shape_or_fail_are_left_alone(other):
    assert rewritten("if_as_where", model(other)) is None
