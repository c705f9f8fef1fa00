"""What the graph alone keeps in FP32: every node on the way, and no more."""

from pathlib import Path

import ml_dtypes
import numpy as np
import pytest

from bisect_trt.conversion.guards import guarded
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Fact
from tests.conversion.support import model_of, normal

HEAD = """g (float[4,8] x, int64[4,8] ids, float[4,8] mask, float[4,1] t) => (float[4,8] y)
    <int64[1] last = {-1}, float one = {1}, float tiny = {1e-12}, float small = {1e-6},
     float almost = {0.9999999}, float fill = {-1e9}, float large = {1e4},
     double wide = {1e-12}>"""
CASES = {
    "normalise": ("guard", "n = ReduceL2(h, last)  c = Clip(n, tiny)  z = Div(h, c)", "n c z"),
    "rms norm": (
        "guard",
        "s = Mul(h, h)  m = ReduceMean(s, last)  a = Add(m, small)  r = Sqrt(a)"
        "  i = Reciprocal(r)  z = Mul(h, i)",
        "s m a r i z",
    ),
    "filter bank": (
        "guard",
        "r = Mul(h, h)  i = Mul(x, x)  p = Add(r, i)  f = MatMul(p, w)  c = Max(f, tiny)"
        "  z = Log(c)",
        "r i p f c z",
    ),
    "logarithm": ("guard", "p = Sigmoid(h)  a = Add(p, tiny)  z = Log(a)", "a z"),
    "bound under one": (
        "guard",
        "p = Sigmoid(h)  c = Min(p, almost)  d = Sub(one, c)  z = Log(d)",
        "c d z",
    ),
    "computed bound": (
        "guard",
        "b = Sub(one, tiny)  p = Sigmoid(h)  c = Min(p, b)  z = Atanh(c)",
        "b c z",
    ),
    "frozen batch norm": ("guard", "a = Add(v, tiny)  r = Sqrt(a)  z = Div(h, r)", "a r"),
    "epsilon of another type": (
        "guard",
        "e = CastLike(wide, h)  a = Add(h, e)  r = Sqrt(a)  z = Div(x, r)",
        "e a r z",
    ),
    "epsilon where it is needed": (
        "guard",
        "e = Mul(mask, tiny)  a = Add(h, e)  z = Div(x, a)",
        "e a z",
    ),
    "given mask": ("mask", "i = Identity(mask)  a = Add(h, i)  z = Softmax(a)", "i a z"),
    "added mask": (
        "mask",
        "o = Sub(one, mask)  f = Mul(o, fill)  a = Add(h, f)  z = Softmax(a)",
        "f a z",
    ),
    "chosen mask": ("mask", "b = Less(h, one)  f = Where(b, fill, h)  z = Softmax(f)", "f z"),
    "large bound": ("mask", "z = Min(h, large)", ""),
    "packed index": (
        "position",
        "c = Cast<to = 1>(ids)  a = Add(c, h)  z = Tanh(a)",
        "c a z",
    ),
    "float timestep": ("position", "a = Mul(t, v)  s = Sin(a)  z = Mul(s, h)", "a s"),
    "learned angle": ("position", "z = Sin(h)", ""),
    "scale from a size": (
        "position",
        "n = Size(h)  c = Cast<to = 1>(n)  r = Sqrt(c)  z = Div(h, r)",
        "c r",
    ),
}


def kept_in(nodes, dtype):
    text = f"{HEAD} {{ h = MatMul(x, w)  {nodes}  k = Add(z, x)  y = MatMul(k, w) }}"
    graph = Graph(model_of(text, w=normal(8, 8), v=np.abs(normal(8))), Path())
    kept = guarded(graph, np.dtype(dtype), {name: Fact((4, 8), "float32") for name in "xk"})
    return {name: reason.value for name, reason in kept.wide.items()}


@pytest.mark.parametrize(("reason", "nodes", "wanted"), CASES.values(), ids=CASES)
def test_a_value_that_fp16_cannot_hold_is_followed_to_its_use(reason, nodes, wanted):
    assert kept_in(nodes, np.float16) == dict.fromkeys(wanted.split(), reason)


def test_bf16_holds_an_epsilon_but_not_a_bound_near_one():
    assert not kept_in(CASES["normalise"][1], ml_dtypes.bfloat16)
    assert set(kept_in(CASES["bound under one"][1], ml_dtypes.bfloat16)) == {"c", "d", "z"}
