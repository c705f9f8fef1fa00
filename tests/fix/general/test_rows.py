from pathlib import Path

import numpy as np
import pytest

from bisect_trt.fix.general.rows import RowFollower
from bisect_trt.fix.general.rows.step import Count, row_axis
from bisect_trt.graph.index import Graph
from tests.fix.remedies import drafter_of, floats, model_of
from tests.support import run_on_ort

RNG = np.random.default_rng(0)
# The Identity stands for a node that picks rows.
TEXT = """g (float[n,4] x, float[k,4] other) => (float[] y) <int64[1] a0 = {{0}},
    int64[1] a1 = {{1}}, int64[1] a2 = {{2}}, int64[1] flat = {{-1}}, int64[2] pairs = {{-1, 2}},
    int64[2] threes = {{-1, 3}}, int64[2] wide = {{4, -1}}, int64[4] image = {{0, 1, 2, 2}},
    int64[2] twice = {{2, 1}}, int64[2] sideways = {{1, 2}}, int64[4] above = {{1, 0, 0, 0}},
    int64[4] left = {{0, 1, 0, 0}}, int64 zero = {{0}}, int64 one = {{1}}, float step = {{0.1}},
    float[4] larger = {{1, 1, 2, 2}}, float[4] more = {{2, 1, 1, 1}}> {{
    r = Identity(x)  {} }}"""
WEIGHTS = {"w": floats(RNG, 4, 4), "b": floats(RNG, 4), "kernel": floats(RNG, 3, 1, 2, 2)}
APART = [
    "m = ReduceMax(r, a1)  y = Div(r, m)",
    "s = Softmax(r)  y = LayerNormalization(s, b)",
    "p = Gemm(r, w, b)  y = MatMul(p, b)",
    "t = Transpose(r)  y = MatMul(w, t)",
    'y = Einsum<equation="nc,cd->dn">(r, w)',
    "i = ArgMax<axis=1>(r)  y = Gather(w, i)",
    "i = ArgMax<axis=1>(r)  y = GatherND(w, i)",
    "v, i = TopK(r, a2)  y = GatherElements<axis=1>(r, i)",
    "p = Reshape(r, pairs)  y = CumSum(p, one)",
    "i = Reshape(r, image)  z = Resize(i, , larger)  c = Conv(z, kernel)  y = Flatten(c)",
    "n = Shape<end=1>(r)  s = Concat<axis=0>(n, a2, a2)  y = Reshape(r, s)",
    "s = Shape(r)  z = ConstantOfShape(s)  y = Concat<axis=1>(z, r)",
    """s = Shape(r)  l = Shape(s)  ones = ConstantOfShape<value=int64[1] {1}>(l)
    free = Mul(ones, flat)  e = Equal(s, free)  t = Where(e, ones, s)  y = Expand(b, t)""",
    "c = Shape<start=1>(r)  f = Cast<to=1>(c)  y = Div(r, f)",
    "p = Pad(r, left)  t = Tile(p, sideways)  y = Slice(t, a1, flat, a1)",
    "c = CastLike(step, r)  y = Mul(r, c)",
    "q = QuantizeLinear(r, step)  y = DequantizeLinear(q, step)",
]
TOGETHER = [
    "y = ReduceMax(r)",
    "y = ReduceMax(r, a0)",
    "y = Softmax<axis=0>(r)",
    "y = LayerNormalization<axis=0>(r, b)",
    "y = CumSum(r, zero)",
    "y, i = TopK<axis=0>(r, a1)",
    "y = Gemm<transA=1>(r, r)",
    "y = Gemm<transB=1>(r, r)",
    "t = Transpose(r)  y = MatMul(t, r)",
    'y = Einsum<equation="nc,mc->n">(r, r)',
    "i = ArgMax<axis=1, keepdims=0>(r)  y = Gather(r, i)",
    "i = ArgMax<axis=1>(r)  y = GatherElements(r, i)",
    "i = ArgMax<axis=1>(r)  y = GatherElements<axis=1>(other, i)",
    "m = ReduceMax<keepdims=0>(r, a1)  u = Unsqueeze(m, a1)  y = Sub(m, u)",
    "y = Add(r, other)",
    "y = Concat<axis=0>(r, r)",
    "y = Slice(r, a0, a2)",
    "y = Reshape(r, threes)",
    "y = Reshape(r, wide)",
    "t = Transpose(r)  y = Reshape(t, flat)",
    "y = Tile(r, twice)",
    "y = Pad(r, above)",
    "i = Reshape(r, image)  y = Resize(i, , more)",
    "u = Unsqueeze(r, a0)  y = GlobalMaxPool(u)",
    "n = Size(r)  y = Cast<to=1>(n)",
    "n = Shape<end=1>(r)  y = Slice(other, a0, n)",
    "n = Shape<end=1>(r)  y = Slice(r, a0, n, a1)",
    "y = acme.Relu(r)",
]


def followed(nodes):
    model = model_of(TEXT.format(nodes), **WEIGHTS)
    graph = Graph(model, Path())
    editor = drafter_of(model, {})._editor(graph)
    return model, RowFollower(graph, editor).follow([0], lambda step: (Count("r"), 4))


@pytest.mark.parametrize("nodes", APART, ids=range(len(APART)))
def test_rows_that_are_followed_come_out_the_same_with_more_behind_them(nodes):
    model, known = followed(nodes)
    axis, count = row_axis(known.rows["y"])
    x = floats(RNG, 5, 4)
    few, all_rows = (run_on_ort(model, {"x": rows, "other": x})[0] for rows in (x[:3], x))
    assert few.ndim == len(known.rows["y"])
    np.testing.assert_allclose(all_rows.take(range(3 * count.each), axis), few, atol=1e-5)


@pytest.mark.parametrize("nodes", TOGETHER, ids=range(len(TOGETHER)))
def test_rows_are_lost_at_a_node_that_mixes_counts_or_moves_them(nodes):
    assert followed(nodes)[1].lost["y"].output[0] == "y"
