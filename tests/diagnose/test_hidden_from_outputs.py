"""Large faults that leave the outputs within rounding, or that an excuse for ties could cover."""

import itertools

import numpy as np
import pytest
from onnx import numpy_helper

import bisect_trt
from tests.diagnose.scripted import Scripted, diagnosed, model_of, normal, proven


def blamed(findings):
    return [node.name for each in findings.findings for node in each.nodes]


BEST_ROWS = model_of(
    """g (float[1, 300, 16] x) => (y) { h = MatMul(x, w)  s = ReduceMax(h, last)
        v, i = TopK<axis = 1>(s, k)  j = Tile(i, times)  y = GatherElements<axis = 1>(h, j) }""",
    w=(16, 8),
    last=[2],
    k=[100],
    times=[1, 1, 8],
)


@pytest.mark.parametrize("factor", [np.nan, 1000, 0, 1])
def test_the_last_ranked_row_may_be_a_runner_up_and_nothing_else(factor):
    last = np.where(np.arange(100) == 99, factor, 1)[:, None]
    found = diagnosed(BEST_ROWS, {"x": normal(1, 300, 16)}, Scripted({"y": lambda y: y * last}))
    assert (found.verdict, blamed(found)) == (("agree", []) if factor == 1 else ("diverge", ["y"]))


@pytest.mark.parametrize("most", [30, 200])
@pytest.mark.parametrize("seed", range(3))
def test_no_tie_excuses_the_loss_of_the_best_box(seed, most):
    model = model_of(
        """g (float[1, 200, 16] x, float[1, 200, 4] boxes) => (y) { h = MatMul(x, w)
            t = Transpose<perm = [0, 2, 1]>(h)  s = Sigmoid(t)
            keep = NonMaxSuppression(boxes, s, most, overlap, least)  y = GatherND(s, keep) }""",
        w=(16, 1),
        most=[most],
        overlap=np.float32([0.5]),
        least=np.float32([0.3]),
    )
    corners = 30 * normal(1, 200, 2, seed=seed)
    feeds = {"x": normal(1, 200, 16, seed=seed), "boxes": np.dstack([corners, corners + 20])}
    assert diagnosed(model, feeds).verdict == "agree"
    assert diagnosed(model, feeds, Scripted({"keep": lambda y: y[1:]})).verdict != "agree"
    twice = Scripted({"keep": lambda y: np.concatenate([y, y[:1]])})
    assert blamed(diagnosed(model, feeds, twice)) == ["keep"]


@pytest.mark.parametrize("dead", ["a", "d"])
def test_a_large_skip_hides_no_dead_branch(dead):
    text = """g (float[12, 16] x) => (y) {
        a = MatMul(x, w)  b = Tanh(a)  d = MatMul(b, v) y = Add(x, d) }"""
    model, feeds = model_of(text, w=normal(16, 16) / 4000, v=(16, 16)), {"x": 900 * normal(12, 16)}
    assert diagnosed(model, feeds).verdict == "agree"
    assert blamed(diagnosed(model, feeds, Scripted({dead: np.zeros_like}))) == [dead]


def test_a_nearly_flat_gate_hides_no_dead_product():
    text = """g (float[8, 32] x) => (y) {
        a = MatMul(x, w)  s = Sigmoid(a)  c = MatMul(x, v)  y = Mul(c, s) }"""
    model, feeds = model_of(text, w=normal(32, 32) / 3000, v=(32, 32)), {"x": normal(8, 32)}
    assert diagnosed(model, feeds).verdict == "agree"
    assert blamed(diagnosed(model, feeds, Scripted({"a": np.zeros_like}))) == ["a"]


def test_an_index_that_is_given_as_a_float_is_still_exact():
    text = """g (float[4, 16] x) => (y) {
        h = MatMul(x, w)  i = ArgMax<axis = 1>(h)  y = Cast<to = 1>(i) }"""
    model, feeds = model_of(text, w=(16, 4000)), {"x": normal(4, 16)}
    assert diagnosed(model, feeds).verdict == "agree"
    assert proven(diagnosed(model, feeds, Scripted({"i": lambda y: y + 1}))) == ["i"]


def test_a_label_that_never_changes_hides_no_race():
    text = """g (float[2, 16] x) => (y) {
        a = MatMul(x, w)  c = MatMul(a, v)  y = ArgMax<axis = 1>(c) }"""
    model, turns = model_of(text, w=(16, 16), v=(16, 5)), itertools.cycle([1] * 6 + [1.15])
    found = diagnosed(model, {"x": normal(2, 16)}, Scripted({"a": lambda y: y * next(turns)}))
    assert found.verdict != "agree" and set(blamed(found)) <= {"a"}


def test_overflows_that_reach_an_fp16_output_are_one_finding_and_no_operators_fault():
    model = model_of(
        """g (float16[4, 8] x) => (float16[4, 8] y, float16[4, 8] z) {
            p = Mul(x, x)  y = Add(p, x)  q = Mul(x, large)  z = Neg(q) }""",
        large=np.float16(300),
    )
    found = diagnosed(model, {"x": (400 * normal(4, 8)).astype(np.float16)})
    assert [each.kind for each in found.findings] == ["precision"] and blamed(found) == ["p", "q"]


def test_a_comparison_with_a_tensors_own_kth_value_is_no_near_tie():
    model = model_of(
        """g (float[4, 16] x) => (y) { h = MatMul(x, w)  v, i = TopK(h, k)  t = ReduceMin(v, last)
            m = Less(h, t)  f = Where(m, low, h)  y = Softmax(f) }""",
        w=(16, 100),
        k=[10],
        last=[1],
        low=np.float32(-np.inf),
    )
    feeds = {"x": normal(4, 16)}
    assert diagnosed(model, feeds).verdict == "agree"
    assert blamed(diagnosed(model, feeds, Scripted(own={"Less": lambda h, t: [h <= t]}))) == ["m"]


def test_a_wrong_scalar_decision_is_named_through_the_real_reference():
    text = """g (float[4, 16] x) => (y) { h = MatMul(x, w)  m = ReduceMax<keepdims = 0>(h)
        c = Greater(m, least)  y = Where(c, h, least) }"""
    model, engine = model_of(text, w=(16, 8), least=np.float32(0.2)), Scripted({"c": np.invert})
    assert blamed(bisect_trt.run(model, normal(4, 16), candidate=engine)) == ["c"]


def test_a_faint_fault_in_fp16_is_not_taken_for_a_harmless_overflow():
    block = "m{0} = MatMul(x{0}, w)  t{0} = Tanh(m{0})  x{1} = Add(x{0}, t{0})"
    body = "  ".join(block.format(n, n + 1) for n in range(8))
    weight = (normal(16, 16) / 4).astype(np.float16)
    model = model_of(f"g (float16[64, 16] x0) => (x8) {{ {body} }}", w=weight)
    feeds, one_row = {"x0": normal(64, 16, dtype=np.float16)}, np.arange(64)[:, None] == 5
    assert diagnosed(model, feeds).verdict == "agree"
    faulty = Scripted({"x3": lambda y: y * np.where(one_row, 1.006, 1)})
    assert diagnosed(model, feeds, faulty).verdict != "agree"


def test_a_layer_scale_that_underflows_fp16_is_no_fault():
    text = """g (float16[12, 16] x) => (y) {
        a = MatMul(x, w)  weak = Mul(a, scale)  s = Add(x, weak)  y = MatMul(s, w) }"""
    model = model_of(text, w=(normal(16, 16) / 4).astype(np.float16), scale=np.float16(1e-6))
    assert diagnosed(model, {"x": normal(12, 16, dtype=np.float16)}).verdict == "agree"


@pytest.mark.parametrize("again", ["v", "gathered"])
def test_two_rankings_in_a_row_may_swap_a_near_tie(again):
    """The second ranks the first one's values, as after a suppression, or the rows it picked."""
    model = model_of(
        f"""g (float[1, 24, 8] x) => (y) {{ h = MatMul(x, w)  s = Squeeze(h, last)
            v, i = TopK<axis = 1>(s, k)  gathered = GatherElements<axis = 1>(s, i)
            top, j = TopK<axis = 1>({again}, k)  picks = GatherElements<axis = 1>(i, j)
            y = Gather(boxes, picks) }}""",
        w=(8, 1),
        boxes=normal(24, 4),
        last=[2],
        k=[12],
    )
    x, w = normal(1, 24, 8), numpy_helper.to_array(model.graph.initializer[0])
    order = np.argsort(-(x @ w).ravel())
    x[0, order[5]] = 0.9985 * x[0, order[4]]  # Too far apart for a rounded run to swap them.
    scores = (x @ w).ravel()
    lift = np.zeros((1, 24, 1), np.float32)
    lift[0, order[4:6], 0] = np.array([-0.55, 0.55]) * (scores[order[4]] - scores[order[5]])
    found = diagnosed(model, {"x": x}, Scripted({"h": lambda h: h + lift}))
    assert found.verdict == "agree"
