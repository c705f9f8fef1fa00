import numpy as np
import pytest

from tests.fix.equivalence import assert_equivalent, op_types


@pytest.mark.parametrize(("opset", "groups", "size"), [(21, 1, 6), (21, 3, 6), (18, 2, 2)])
def test_it_becomes_primitives(opset, groups, size):
    text = f"""g (float[n,6,3,5] x, float[{size}] s, float[{size}] b) => (float[] y) {{
        y = GroupNormalization<num_groups={groups}, epsilon=0.1>(x, s, b) }}"""
    changed = assert_equivalent("group_norm", text, opset, original=by_definition)
    assert "GroupNormalization" not in op_types(changed)


def by_definition(model, feeds):
    x, scale, bias = feeds.values()
    grouped = x.reshape(len(x), model.graph.node[0].attribute[0].i, -1)
    y = (grouped - grouped.mean(2, keepdims=True)) / np.sqrt(grouped.var(2, keepdims=True) + 0.1)
    y = y.reshape(len(x), len(scale), -1) * scale[:, None] + bias[:, None]
    return [y.reshape(x.shape)]


def test_the_references_own_error_in_a_large_group_is_not_held_against_it():
    text = """g (float[1,64,64,64] x, float[64] s, float[64] b) => (float[] y) {
        y = GroupNormalization<num_groups=1, epsilon=0.1>(x, s, b) }"""
    assert_equivalent("group_norm", text, tolerance=1e-4, original=by_definition)
