import numpy as np
import pytest

from tests.fix.equivalence import assert_equivalent, rewritten


@pytest.mark.parametrize(
    "equation",
    ["B I D, B J D -> B I J", "bIi,bJi->JbI", "bZd,bad", "...id,...jd->...ij", "...id,...jd"],
)
def test_the_equation_comes_out_in_lower_case(equation):
    text = f"""g (float[2,3,4] a, float[2,5,4] b) => (float[] y) {{
        y = Einsum<equation="{equation}">(a, b) }}"""
    (node,) = assert_equivalent("einsum_letters", text, original=on_numpy).graph.node
    assert set(node.attribute[0].s.decode()) <= set("abcdefghijklmnopqrstuvwxyz,->")


def test_a_plain_equation_is_left_alone():
    text = 'g (float[2,3] a) => (float[] y) { y = Einsum<equation="ij -> ji">(a) }'
    assert rewritten("einsum_letters", text) is None


def on_numpy(model, feeds):
    return [np.einsum(model.graph.node[0].attribute[0].s.decode(), *feeds.values())]
