"""Control flow, quantisers, plugins and the like, with faults planted in ONNX Runtime."""

import numpy as np
import pytest

from tests.simulation.harness import simulate
from tests.support import TamperedEngine, named, parse, swapping

X = {"x": np.random.default_rng(0).standard_normal((4, 8)).astype(np.float32)}
CONTROL_FLOW = {
    "If": """flow = If(yes) <
        then_branch = t () => (float[4,8] r) { p = Mul(a, two)  bad = Sin(p)  r = Add(bad, a) },
        else_branch = e () => (float[4,8] s) { s = Abs(a) }>""",
    "Loop": """flow = Loop(three, yes, a) <body = b (int64 i, bool go, float[4,8] v)
        => (bool on, float[4,8] r) {
        on = Identity(go)  p = Mul(v, two)  bad = Sin(p)  r = Add(bad, a) }>""",
    "Scan": """flow = Scan(a) <num_scan_inputs = 1, body = b (float[8] row) => (float[8] r) {
        p = Mul(row, two)  bad = Sin(p)  r = Add(bad, row) }>""",
}


@pytest.mark.parametrize("op_type", CONTROL_FLOW)
def test_a_fault_inside_a_body_is_narrowed_to_the_bodys_node(op_type):
    model = parse(
        "g (float[4,8] x) => (float[4,8] y) <bool yes = {1}, int64 three = {3}, float two = {2}>"
        f"{{ a = Tanh(x)  {CONTROL_FLOW[op_type]}  y = Neg(flow) }}"
    )
    (finding,) = simulate(model, X, swapping("bad", "Cos")).findings
    assert finding.proven and [(n.name, n.inside) for n in finding.nodes] == [("bad", ("flow",))]
    assert simulate(model, X, TamperedEngine()).verdict == "agree"


def test_a_quantise_pair_is_never_cut_from_the_operator_that_it_feeds():
    model = parse("""g (float[4,8] x) => (float[4,8] y) <float s = {0.02}, int8 z = {0}> {
        a = Tanh(x)  q = QuantizeLinear(a, s, z)  d = DequantizeLinear(q, s, z)
        bad = Sin(d)  y = Neg(bad) }""")
    engine = swapping("bad", "Cos")
    (finding,) = simulate(model, X, engine).findings
    assert [(n.name, n.supporting) for n in finding.nodes] == [
        ("bad", False),
        ("q", True),
        ("d", True),
    ]
    for build in (b for b in engine.builds if "bad" in {n.name for n in b.model.graph.node}):
        assert not {"q", "d"} & {*build.experiment.outputs, *build.experiment.feeds}


def test_a_fault_in_shape_arithmetic_is_not_blamed_on_its_reader():
    model = parse("""g (float[4,8] x) => (float[4,8] y) <int64 one = {1}> {
        a = Tanh(x)  dims = Shape(a)  width = Gather(dims, one)  size = Cast<to=1>(width)
        bad = Sqrt(size)  scaled = Div(a, bad)  y = Neg(scaled) }""")
    assert named(simulate(model, X, swapping("bad", "Exp"))) == [["bad"]]


@pytest.mark.parametrize("faulty", ["before", "after", None])
def test_a_plugin_is_not_judged_but_both_sides_of_it_are(faulty):
    model = parse(
        "g (float[4,8] x) => (float[4,8] y) { before = Sin(x)  plugin = acme.Swirl(before) "
        "after = Sin(plugin)  y = Neg(after) }"
    )

    def edit(node, build):
        node.domain = ""
        node.op_type = {"plugin": "Erf", faulty: "Cos"}.get(node.name, node.op_type)

    findings = simulate(model, X, TamperedEngine(edit))
    assert named(findings) == ([[faulty]] if faulty else [])
    assert findings.verdict == ("diverge" if faulty else "inconclusive")
    assert "Not judged: plugin" in findings.warnings[0]


def test_random_operators_get_the_same_draws_in_both_engines():
    model = parse("g (float[4,8] x) => (float[4,8] y) { r = RandomNormalLike(x)  y = Add(x, r) }")
    assert simulate(model, X, TamperedEngine()).verdict == "agree"


def test_a_sequence_stays_inside_a_cut():
    model = parse("""g (float[4,8] x) => (float[4,8] y) {
        rows = SplitToSequence(x)  joined = ConcatFromSequence<axis=0>(rows)
        bad = Sin(joined)  y = Neg(bad) }""")
    assert named(simulate(model, X, swapping("bad", "Cos"))) == [["bad"]]


def test_data_dependent_shapes_empty_tensors_and_scalars_are_searched():
    model = parse("""g (float[4,8] x) => (float y, float[] none)
        <float zero = {0}, int64[1] start = {0}> {
        positive = Greater(x, zero)  at = NonZero(positive)  places = Cast<to=1>(at)
        bad = Sin(places)
        y = ReduceSum<keepdims=0>(bad)  none = Slice(x, start, start) }""")
    assert named(simulate(model, X, swapping("bad", "Cos"))) == [["bad"]]


def test_a_fault_before_non_max_suppression_is_named_and_not_the_suppression():
    model = parse("""g (float[1,20,4] boxes, float[1,2,20] x) => (int64[] y)
        <int64[1] most = {10}, float[1] overlap = {0.5}> {
        bad = Sin(x)  y = NonMaxSuppression(boxes, bad, most, overlap) }""")
    rng = np.random.default_rng(0)
    feeds = {"boxes": rng.random((1, 20, 4), np.float32), "x": rng.random((1, 2, 20), np.float32)}
    assert named(simulate(model, feeds, swapping("bad", "Cos"))) == [["bad"]]
    assert simulate(model, feeds, TamperedEngine()).verdict == "agree"


def test_a_wrong_shape_is_a_fault():
    model = parse(
        "g (float[4,8] x) => (float[] y) { a = Tanh(x)  bad = Transpose(a)  y = Neg(bad) }"
    )
    (finding,) = simulate(model, X, swapping("bad", "Identity")).findings
    assert (finding.nodes[0].name, finding.proven, finding.output_errors[0].state) == (
        "bad",
        True,
        "shape",
    )


def test_a_reference_of_only_nan_is_inconclusive():
    model = parse("g (float[4,8] x) => (float[4,8] y) { z = Sub(x, x)  y = Div(z, z) }")
    findings = simulate(model, X, swapping("y", "Add"))
    assert (findings.verdict, findings.findings) == ("inconclusive", ())


def test_a_kernel_that_onnxruntime_lacks_is_taken_from_onnxs_evaluator():
    model = parse("g (int16[2] x) => (int16[2] y) { y = Relu(x) }")
    findings = simulate(model, {"x": np.array([3, 4], np.int16)}, swapping("y", "Identity"))
    assert findings.verdict == "agree" and "evaluator stood in" in findings.notes[0]
