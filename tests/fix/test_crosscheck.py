"""A remedy that is right on the sample, and wrong at another size or value, is never used."""

from pathlib import Path

import numpy as np
import pytest
from onnx import TensorProto, helper

from bisect_trt.core.experiment import Experiment, Span
from bisect_trt.errors import InconclusiveError
from bisect_trt.fix.crosscheck import CrossCheck
from bisect_trt.fix.crosscheck.sizes import other_shapes
from bisect_trt.fix.remedy import Remedy
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Fact, Question
from tests.fix.engines import fixed, refusing
from tests.fix.equivalence import objection, on_reference
from tests.fix.remedies import drafter_of, floats, model_of
from tests.support import run_on_ort

X = {"x": floats(np.random.default_rng(0), 6, 6)}


def after_tanh(nodes, dims="h,w"):
    """No awkward value could get past the Tanh, so the nodes after it must be cut out."""
    constants = "int64[1] last = {-1}, float one = {1}, float six = {6}"
    return model_of(f"g (float[{dims}] x) => (float[] y) <{constants}> {{ t = Tanh(x) {nodes} }}")


@pytest.mark.parametrize(
    ("old", "new", "words"),
    [
        ("y = ReduceMean(t, last)", "s = ReduceSum(t, last) y = Div(s, six)", "results at x:3x3"),
        ("y = Relu(t)", "u = Transpose(t) v = Max(t, u) m = Min(t, v) y = Relu(m)", "at x:6x1"),
        ("y = Relu(t)", "z = Sub(one, one) y = Max(t, z)", ""),
        ("y = Sign(t)", "a = Abs(t) y = Div(t, a)", "with zeros in t"),
        (
            "y = Hardmax(t)",
            "m = ReduceMax(t, last) e = Equal(t, m) y = Cast<to=1>(e)",
            "at x:6x7",  # The added column repeats the first, and so ties with it.
        ),
        ("y = Round(t)", "i = Round(t) j = Cast<to=6>(i) y = Cast<to=1>(j)", "huge values in t"),
        (
            "y = Softmax(t)",
            "e = Exp(t) s = ReduceSum(e, last) y = Div(e, s)",
            "with a large offset in t",
        ),
        ("y = Relu(t)", "h = Sign(t) k = Relu(h) y = Mul(t, k)", "-inf in t"),
    ],
)
def test_a_formula_that_holds_on_the_sample_only_is_found_out(old, new, words):
    original, changed = after_tanh(old), after_tanh(new)
    np.testing.assert_allclose(*(run_on_ort(m, X)[0] for m in (original, changed)), atol=1e-6)
    said = objection(original, changed, X)
    assert words in said and bool(said) == bool(words)


def test_the_originals_own_rounding_is_not_held_against_a_better_formula():
    moments = "m = ReduceMean(t, last)"
    squares = "q = Mul(t, t) a = ReduceMean(q, last) b = Mul(m, m) y = Sub(a, b)"
    centred = "c = Sub(t, m) d = Mul(c, c) y = ReduceMean(d, last)"
    unstable, stable = (after_tanh(f"{moments} {rest}") for rest in (squares, centred))
    unstable.graph.node[1].name = "its own mean"
    assert objection(unstable, stable, X) == ""
    assert "a large offset" in objection(stable, unstable, X)


def test_only_sizes_that_the_profile_and_the_axes_allow_are_tried():
    old, new = "y = ReduceMean(t, last)", "s = ReduceSum(t, last) y = Div(s, six)"
    rows, columns = ({"x": Span((low, (6, 6), (6, 6)))} for low in ((1, 6), (6, 5)))
    assert objection(after_tanh(old, "h,6"), after_tanh(new, "h,6"), X) == ""
    assert objection(after_tanh(old), after_tanh(new), X, [rows]) == ""
    assert objection(after_tanh(old), after_tanh(new), X, [columns]).endswith("at x:6x5")


def test_sizes_are_one_equal_unequal_and_summed_and_named_axes_move_together():
    model = model_of("g (float[1,new] x, float[1,past] k, float[1,all] m, float[all] n) => () {}")
    sample = {"x": np.ones((1, 2)), "k": np.ones((1, 8)), "m": np.ones((1, 10)), "n": np.ones(10)}
    found = other_shapes(Graph(model, Path()), sample, (), sample)
    assert all(shapes["m"][1] == shapes["n"][0] for shapes in found)
    sizes = {tuple(shapes[name][1] for name in "xkm") for shapes in found}
    assert sizes >= {(1, 1, 1), (2, 2, 2), (1, 8, 10), (2, 4, 10), (2, 9, 11), (3, 8, 11)}


def test_a_flag_that_guards_a_size_keeps_its_branches():
    model = model_of("""g (float[6,6] x, float[n,6] past, bool cached) => (float[6,6] y) {
        y = If(cached) <then_branch = a () => (float[6,6] p) { p = Add(x, past) },
                        else_branch = b () => (float[6,6] q) { q = Relu(x) }> }""")
    drafter = drafter_of(model, {**X, "past": X["x"], "cached": np.array(True)})
    assert drafter.problem(plan := (Remedy("general", ("y",), "both branches"),)) is None
    assert drafter.rejected == {plan: "the nodes for y fail at past:3x6, with cached switched"}


def test_a_stated_size_that_no_longer_holds_is_not_built_into_a_rewrite():
    model = model_of("g (float[h,w] x) => (float[] y) { t = com.microsoft.Gelu(x) y = Trilu(t) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    model.graph.value_info.append(helper.make_tensor_value_info("t", TensorProto.FLOAT, [6, 6]))
    after = drafter_of(model, X).problem((Remedy("rewrite", ("y",), "trilu"),))
    (y,) = run_on_ort(after.graph.model, {"x": np.full((2, 3), 9, np.float32)})
    assert y.tolist() == [[9, 9, 9], [0, 9, 9]]


def test_fix_writes_no_such_model_and_says_why(tmp_path):
    """ONNX defines Softplus by an Exp that overflows."""
    model = model_of("g (float[6,6] x) => (float[6,6] y) { y = Softplus(x) }")
    fix = fixed(tmp_path / "fixed.onnx", model, X, refusing("Softplus"))
    assert fix.status == "not fixed"
    assert "the nodes for y give other results with a large offset in x" in repr(fix.attempts)


def counting(calls, fails=lambda experiment: False):
    def bind(graph):
        def evaluate(experiment, question):
            calls.append(experiment)
            if fails(experiment):
                raise InconclusiveError("The reference gave no answer: it crashed.")
            return on_reference(graph)(experiment, question)

        return evaluate

    return bind


def test_repeated_blocks_cost_as_much_as_one_and_a_second_look_nothing():
    def runs_for(blocks):
        def chain(op_type):
            nodes = (f"a{n} = Tanh(x{n}) x{n + 1} = {op_type}" % n for n in range(blocks))
            text = f"g (float[n,6] x0) => (float[] x{blocks}) {{ {' '.join(nodes)} }}"
            return Graph(model_of(text), Path())

        facts = {f"a{n}": Fact((6, 6), "float32") for n in range(blocks)}
        check = CrossCheck(chain("Identity(a%d)"), {"x0": X["x"]}, counting(calls := []), (), facts)
        assert check.objection(chain("Sum(a%d)")) == ""
        count = len(calls)
        assert check.objection(chain("Sum(a%d)")) == "" and len(calls) == count
        return count

    assert runs_for(1) == runs_for(12) == 25


def test_a_crash_of_the_reference_counts_only_against_the_new_nodes():
    old, new = (Graph(after_tanh(n), Path()) for n in ("y = Neg(t)", "u = Sum(t) y = Neg(u)"))

    def has_infinity(experiment):
        return any(np.isinf(value).any() for value in experiment.feeds.values())

    assert CrossCheck(old, X, counting([], has_infinity)).objection(new) == ""
    only_new = counting([], lambda each: has_infinity(each) and len(each.nodes) > 1)
    assert CrossCheck(old, X, only_new).objection(new).endswith("fail with some inf in t")


def test_a_size_that_a_kernel_refuses_is_not_given_to_onnxs_slow_evaluator():
    text = "g (float[n,1,6,6] x, float[m,1,1,2] grid) => (float[] y) { y = GridSample(x, grid) }"
    feeds = {"x": np.ones((2, 1, 6, 6), np.float32), "grid": np.zeros((3, 1, 1, 2), np.float32)}
    reference = on_reference(Graph(model_of(text), Path()))
    experiment = Experiment(frozenset({0}), ("y",), feeds)
    assert reference(experiment, Question()).substituted == ("y",)
    assert list(reference(experiment, Question(substitutes=())).gaps) == ["y"]
