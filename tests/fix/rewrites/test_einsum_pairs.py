import pytest

from tests.fix.equivalence import assert_equivalent, on_onnx_evaluator


@pytest.mark.parametrize(
    "equation", ["nlhd,nhdv,nlh->nlhv", "NLHD,NHDV,NLH->V", "nlhd,nhdv,nlh", "...lhd,...hdv,...lh"]
)
def test_three_inputs_become_pairs(equation):
    text = f"""g (float[2,3,4,5] a, float[2,4,5,6] b, float[2,3,4] c) => (float[] y) {{
        y = Einsum<equation="{equation}">(a, b, c) }}"""
    changed = assert_equivalent("einsum_pairs", text, tolerance=1e-4, original=on_onnx_evaluator)
    assert [len(node.input) for node in changed.graph.node] == [2, 2]
