"""`agree` needs every check to have passed, and an excuse covers only what it can explain."""

import itertools

import ml_dtypes
import numpy as np
import pytest

from bisect_trt.core.experiment import BuildConfig
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.custom import CustomEngine
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.compare import Tolerance
from tests.diagnose.scripted import Scripted, diagnosed, model_of, normal, profile, proven, states
from tests.simulation.harness import simulate
from tests.support import run_on_ort

X = {"x": normal(12, 16)}
LABEL = model_of(
    "g (float[n, 16] x) => (y) { m = MatMul(x, w)  z = MatMul(m, head)  y = ArgMax<axis = 1>(z) }",
    w=(16, 16),
    head=(16, 5),
)
PLAIN = model_of("g (float[n, 16] x) => (y) { m = MatMul(x, w)  y = Tanh(m) }", w=(16, 16))


def test_a_node_that_is_wrong_when_cut_out_is_a_finding_though_the_label_stays():
    found = diagnosed(LABEL, X, Scripted({"m": lambda y: 3 * y}))
    (finding,) = found.findings
    assert (found.exit_status, finding.proven, finding.nodes[0].name) == (1, False, "m")
    assert [each.check for each in finding.evidence if not each.holds] == ["shows_at_outputs"]
    assert (states(found)["outputs"], states(found)["stretches"]) == ("passed", "failed")


@pytest.mark.parametrize("order", [1, -1])
def test_every_sample_is_checked_stretch_by_stretch(order):
    samples = [Sample("small", {"x": X["x"] / 100}), Sample("large", X)][::order]
    engine = Scripted({"m": lambda y: y * (3 if np.abs(y).max() > 1 else 1)})
    assert diagnosed(LABEL, {}, engine, samples=samples).verdict == "diverge"


def test_stretches_that_the_budget_leaves_unchecked_earn_no_agree():
    found = simulate(LABEL, X, CustomEngine(Scripted()), budget=Budget(max_builds=1))
    assert (found.verdict, found.complete, found.reach) == ("inconclusive", False, None)


@pytest.mark.parametrize(("refused", "verdict"), [({"m"}, "agree"), ({"m", "z"}, "inconclusive")])
def test_marks_that_break_the_build_are_left_out(refused, verdict):
    class Refusing(Scripted):
        def build(self, model):
            if refused & {output.name for output in model.graph.output}:
                raise ValueError("no such output")
            return super().build(model)

    assert diagnosed(LABEL, X, Refusing()).verdict == verdict


@pytest.mark.parametrize("judge", [None, Tolerance(1.0)])
@pytest.mark.parametrize("end", ["y = Neg(m)", "y = ArgMax<axis = 1>(m)"])
def test_nothing_but_nan_is_no_agreement(end, judge):
    model = model_of(
        f"g (float[n, 16] x) => (y) {{ l = Log(x)  m = MatMul(l, w)  {end} }}", w=(16, 4)
    )
    found = diagnosed(model, {"x": -np.abs(X["x"])}, judge=judge)
    assert found.verdict == "inconclusive" and "only NaN" in found.summary


PLUGGED = model_of(
    "g (float[n, 16] x) => (float[n, 16] y) { t = Tanh(x)  p = acme.Twice(t)  y = Neg(p) }"
)


@pytest.mark.parametrize(
    ("factor", "given", "verdict"),
    [(2, False, "inconclusive"), (2, True, "agree"), (0, True, "inconclusive")],
)
def test_only_the_expected_outputs_can_vouch_for_a_plugin(factor, given, verdict):
    engine = Scripted(own={"Twice": lambda x: [x * np.float32(factor)]})
    found = diagnosed(PLUGGED, X, engine, expected={"y": -2 * np.tanh(X["x"])} if given else {})
    assert (found.verdict, found.findings) == (verdict, ())


def test_rounding_that_the_model_magnifies_is_a_precision_finding_that_says_where():
    block = "m{0} = MatMul(x{0}, w)  fast{0} = Mul(m{0}, gain)  x{1} = Sin(fast{0})"
    body = "  ".join(block.format(n, n + 1) for n in range(3))
    text = f"g (float[n, 16] x) => (x3) {{ x0 = Identity(x)  {body} }}"
    model = model_of(text, w=(16, 16), gain=np.float32(16))
    (finding,) = diagnosed(model, X).findings
    assert (finding.kind, finding.cause, finding.nodes) == ("precision", "drift", ())
    assert finding.first_bad_tensor == "x3" and "grows most at x3" in finding.summary


def test_a_criterion_holds_for_every_run():
    turns = itertools.cycle([1, 1, 1, 1, 1.0005])
    steady = Scripted().build(PLAIN)(X)[0]

    def same(name, expected, actual):
        return np.allclose(actual, steady, 0, 1e-5)

    assert diagnosed(PLAIN, X, Scripted(), judge=same).verdict == "agree"
    found = diagnosed(PLAIN, X, Scripted({"m": lambda y: y * next(turns)}), judge=same)
    assert (found.verdict, states(found)["criterion"]) == ("diverge", "failed")


@pytest.mark.parametrize(("atol", "passes"), [(2, True), (1, False), (0, False)])
def test_a_tolerance_applies_to_integers(atol, passes):
    assert Tolerance(atol)("y", np.array([5, 0], np.uint8), np.array([3, 1], np.uint8)) == passes
    assert not Tolerance()("y", np.array([2**60]), np.array([2**60 + 1]))


def test_expected_outputs_are_compared_even_outside_the_profile():
    wrong = {"y": -run_on_ort(PLAIN, X)[0]}
    (finding,) = diagnosed(
        PLAIN, X, expected=wrong, profiles=profile(x=((1, 16), (4, 16)))
    ).findings
    assert (finding.kind, finding.evidence[0].check) == ("export", "reference_differs")


def test_fp16_excuses_the_expected_outputs_only_if_they_were_computed_in_it():
    engine, right = Scripted(), run_on_ort(PLAIN, X)[0]
    engine.float32_bits, config = 14, BuildConfig("fp16")
    off = {"y": right * np.float32(1.001)}
    assert diagnosed(PLAIN, X, engine, expected=off, config=config).findings[0].kind == "export"
    half = {"y": off["y"].astype(np.float16).astype(np.float32)}
    assert diagnosed(PLAIN, X, engine, expected=half, config=config).verdict == "agree"


@pytest.mark.parametrize("precision", ["", "fp16"])
@pytest.mark.parametrize("rows", [1, 12])
def test_an_offset_hides_no_dead_product(rows, precision):
    offsets = np.array([900, 1100, 2000, 700], np.float32)
    text = "g (float[n, 16] x) => (y) { m = MatMul(x, w)  y = Add(m, b) }"
    model, feeds = model_of(text, w=(16, 4), b=offsets), {"x": normal(rows, 16)}
    found = diagnosed(model, feeds, Scripted({"m": np.zeros_like}), config=BuildConfig(precision))
    assert [node.name for each in found.findings for node in each.nodes] == ["m"]
    assert diagnosed(model, feeds, config=BuildConfig(precision)).verdict == "agree"


def test_a_gemms_own_bias_hides_no_dead_product():
    bias = np.full(4, 1500.3, np.float32)
    model = model_of("g (float[n, 16] x) => (y) { y = Gemm(x, w, b) }", w=(16, 4), b=bias)
    assert proven(diagnosed(model, X, Scripted({"y": lambda y: 0 * y + bias}))) == ["y"]
    assert diagnosed(model, X).verdict == "agree"


def test_padding_beside_large_values_must_be_zero():
    model = model_of(
        """g (float[n, 16] x, float[n, 1] valid) => (y) { m = MatMul(x, w)  boxes = Mul(m, pixels)
            s = MatMul(x, v)  p = Sigmoid(s)  kept = Mul(p, valid)
            y = Concat<axis = 1>(boxes, kept) }""",
        w=(16, 4),
        v=(16, 1),
        pixels=np.float32(2000),
    )
    feeds = {**X, "valid": (np.arange(12) < 9).astype(np.float32)[:, None]}
    engine = Scripted({"kept": lambda y: np.where(y == 0, 0.4, y)})
    assert proven(diagnosed(model, feeds, engine)) == ["kept"]
    assert diagnosed(model, feeds).verdict == "agree"


def top_k(sorted_):
    text = f"""g (float[n, 16] x) => (top, picks) {{
        z = MatMul(x, w)  top, picks = TopK<sorted = {sorted_}>(z, k) }}"""
    return model_of(text, w=(16, 3000), k=np.array([12]))


def picking(places):
    def top(scores, k):
        order = np.argsort(-scores, kind="stable")
        return [
            np.take_along_axis(scores, order[:, :12], 1)[:, np.argsort(np.argsort(places))],
            order[:, places],
        ]

    return Scripted(own={"TopK": top})


@pytest.mark.parametrize("precision", ["", "fp16"])
@pytest.mark.parametrize(
    ("sorted_", "places", "verdict"),
    [
        (1, range(12), "agree"),
        (1, [*range(11), 900], "diverge"),
        (1, [*range(11), 10], "diverge"),
        (0, range(12), "agree"),
        (0, [5, 0, 11, 3, 2, 1, 4, 10, 9, 6, 8, 7], "agree"),
        (0, [*range(11), 900], "diverge"),
    ],
)
def test_a_tie_or_an_open_order_excuses_only_a_contender(sorted_, places, verdict, precision):
    found = diagnosed(top_k(sorted_), X, picking(list(places)), config=BuildConfig(precision))
    assert found.verdict == verdict and set(proven(found)) <= {"top"}


def summed_in_half(a, b):
    total = np.zeros((len(a), b.shape[1]), np.float16)
    for part in np.array_split(np.arange(len(b)), max(len(b) // 16, 1)):
        total = (total + a[:, part].astype(np.float32) @ b[part].astype(np.float32)).astype(a.dtype)
    return [total if a.dtype == np.float16 else a @ b]


@pytest.mark.parametrize("mean", [0, 1])
def test_fp16_sums_are_rounding_where_the_probe_shows_them(mean):
    weight = ((normal(4096, 32) + mean) / 64).astype(np.float16)
    model = model_of("g (float16[8, 4096] x) => (y) { y = MatMul(x, w) }", w=weight)
    feeds = {"x": normal(8, 4096, dtype=np.float16) + np.float16(mean)}
    assert diagnosed(model, feeds, Scripted(own={"MatMul": summed_in_half})).verdict == "agree"
    # An engine that adds up in FP32 is held to that.
    assert proven(diagnosed(model, feeds, Scripted({"y": lambda y: y * 1.012}))) == ["y"]


def test_a_short_fp16_sum_of_large_terms_is_rounding_too():
    """Tanh flattens all but the few results that cancelled, so those alone show the sum's error."""
    weight = (normal(64, 64) / 8).astype(np.float16)
    model = model_of("g (float16[64, 64] x) => (y) { m = MatMul(x, w)  y = Tanh(m) }", w=weight)
    feeds = {"x": (40 * normal(64, 64, seed=1)).astype(np.float16)}
    assert diagnosed(model, feeds, Scripted(own={"MatMul": summed_in_half})).verdict == "agree"


@pytest.mark.parametrize(
    ("name", "codes", "scale"),
    [
        ("FP8", lambda x: x.clip(-448, 448).astype(ml_dtypes.float8_e4m3fn), np.float32(0.01)),
        ("INT4", lambda x: np.rint(x.clip(-8, 7)), np.full((12, 1), 0.3, np.float32)),
    ],
)
def test_modelopts_quantisers_stay_in_the_build_that_is_judged(name, codes, scale):
    model = model_of(
        f"""g (float[12, 16] x) => (float[12, 16] y) {{ q = acme.TRT_{name}QuantizeLinear(x, s)
            d = acme.TRT_{name}DequantizeLinear(q, s)  y = MatMul(d, w) }}""",
        w=(16, 16),
        s=scale,
    )
    own = {
        f"TRT_{name}QuantizeLinear": lambda x, s: [codes(x / s).astype(np.float32)],
        f"TRT_{name}DequantizeLinear": lambda q, s: [q * s],
    }

    class WrongWhenQuantised(Scripted):
        def build(self, model):
            fused = any(node.name == "d" for node in model.graph.node)
            return Scripted({"y": np.negative} if fused else {}, own).build(model)

    healthy = diagnosed(model, X, Scripted(own=own))
    assert (healthy.verdict, healthy.warnings) == ("agree", ())
    assert "y" in proven(diagnosed(model, X, WrongWhenQuantised()))


@pytest.mark.parametrize(("kind", "dtype"), [("float16", np.float16), ("float", np.float32)])
def test_a_quantiser_may_round_its_quotient_in_the_scales_type(kind, dtype):
    model = model_of(
        f"""g ({kind}[64, 64] x) => (y) {{
            q = QuantizeLinear(x, s, zero)  y = DequantizeLinear(q, s, zero) }}""",
        s=dtype(0.0394),
        zero=np.int8(0),
    )
    halfway = np.rint(normal(64, 64) * 30) + 0.5
    feeds = {"x": (halfway * dtype(0.0394)).astype(dtype)}

    def by_reciprocal(x, s, zero):
        return [np.rint(x * (1 / s)).clip(-128, 127).astype(np.int8)]

    own = {"QuantizeLinear": by_reciprocal, "DequantizeLinear": lambda q, s, zero: [q * s]}
    assert diagnosed(model, feeds, Scripted(own=own)).verdict == "agree"
    feeds = {"x": normal(64, 64, dtype=dtype)}
    assert diagnosed(model, feeds, Scripted(own=own)).verdict == "agree"
    assert diagnosed(model, feeds, Scripted({"q": lambda q: q + 1}, own)).verdict == "diverge"
