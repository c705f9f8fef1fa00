import numpy as np
import onnx
import pytest

from tests.fix.engines import fixed, refusing
from tests.fix.remedies import assert_same, changed, floats, model_of, operators
from tests.simulation.harness import simulate
from tests.support import named

X = {"x": floats(np.random.default_rng(0), 3, 4)}
APPENDING = """g (float[n,4] x) => (float[] y) <bool yes = {{1}}, int64 zero = {{0}},
    int64 three = {{3}}> {{
    sizes = Shape(x)  rows = Gather(sizes, zero)  none = SequenceEmpty<dtype=1>()
    all, last = Loop({trips}, yes, none, x) <body = step
        (int64 i, bool on, seq(float[]) made, float[n,4] state)
        => (bool again, seq(float[]) more, float[n,4] next) {{
        next = Sin(state)  more = SequenceInsert(made, next{place})  again = Identity(on) }}>
    y = ConcatFromSequence<axis={axis}, new_axis={new}>(all) }}"""
GROWING = """g (float[n,4] x) => (float[] y, float[] peaks)
    <bool yes = {{1}}, int64 three = {{3}}> {{
    y, peaks = Loop(three, yes, x) <body = step (int64 i, bool on, float[n,?] row)
        => (bool again, float[n,?] longer, float peak) {{ sines = Sin(row)
        longer = Concat<axis=1>(row, sines)  peak = ReduceMax<keepdims=0>(sines)
        again = {} }}> }}"""


def appending(trips="rows", axis=0, new=1, place=""):
    return model_of(APPENDING.format(trips=trips, axis=axis, new=new, place=place))


def has_lists(model):
    return any("Sequence" in op_type for op_type in operators(model))


@pytest.mark.parametrize(("axis", "new"), [(0, 1), (-1, 1), (0, 0), (1, 0)])
def test_a_list_that_is_only_appended_to_is_collected_for_any_number_of_trips(tmp_path, axis, new):
    model, engine = appending(axis=axis, new=new), refusing("SequenceEmpty", "ConcatFromSequence")
    fix = fixed(tmp_path / "f.onnx", model, X, engine)
    after = onnx.load(fix.path)
    assert "Loop" in operators(after) and not has_lists(after)
    model.graph.output[0].CopyFrom(after.graph.output[0])
    for value in (*model.graph.output, *after.graph.output):
        value.type.tensor_type.ClearField("shape")
    assert_same(model, after, {"x": np.tile(X["x"], (2, 1))})


def test_any_other_list_of_known_length_is_unrolled_and_resolved(tmp_path):
    engine = refusing("SequenceEmpty", "SequenceInsert", "ConcatFromSequence")
    fix = fixed(tmp_path / "f.onnx", appending("three", place=", zero"), X, engine)
    assert fix.status == "fixed" and [change.split()[0] for change in fix.changes] == [
        "unroll",
        "replace",
    ]


def test_all_the_operators_of_a_list_are_one_finding():
    found = simulate(appending(), X, refusing("SequenceEmpty", "ConcatFromSequence"))
    assert named(found) == [["none", "all", "y"]]


def test_a_tensor_that_grows_is_unrolled_unless_the_loop_may_end_early():
    after = changed(model := model_of(GROWING.format("Identity(on)")), ("unroll", "y"))
    assert "Loop" not in operators(after)
    assert_same(model, after, X)
    assert changed(model_of(GROWING.format("Equal(peak, peak)")), ("unroll", "y")) is None
    assert changed(appending(), ("unroll", "all")) is None


def test_a_loop_that_a_counter_ends_is_unrolled():
    model = model_of(
        """g (float[n,4] x) => (float[n,4] y) <bool yes = {1}, int64 zero = {0}, int64 one = {1},
        int64 three = {3}, int64 endless = {9223372036854775807}> {
        y, end = Loop(endless, yes, x, zero) <body = step (int64 i, bool on, float[n,4] v, int64 at)
            => (bool again, float[n,4] sines, int64 next) { sines = Sin(v)  next = Add(at, one)
            early = Less(next, three)  again = And(early, yes) }> }"""
    )
    after = changed(model, ("unroll", "y"))
    assert operators(after).count("Sin") == 3
    assert_same(model, after, X)


@pytest.mark.parametrize(
    "nodes",
    [
        "s = SplitToSequence<axis=1, keepdims=0>(x)  y = SequenceAt(s, last)",
        """s = SplitToSequence<axis=1>(x, three)  t = SequenceErase(s, zero)
            y = SequenceAt(t, zero)""",
        """s = SplitToSequence<axis=1>(x, parts)  t = SequenceInsert(s, x, last)
            y = ConcatFromSequence<axis=1>(t)""",
        """s = SequenceConstruct(x, x)  n = SequenceLength(s)  f = Cast<to=1>(n)
            all = ConcatFromSequence<axis=0, new_axis=1>(s)  y = Mul(all, f)""",
    ],
)
def test_a_list_of_known_length_becomes_its_tensors(nodes):
    numbers = "int64 last = {-1}, int64 zero = {0}, int64 three = {3}, int64[2] parts = {1, 3}"
    model = model_of(f"g (float[n,4] x) => (float[] y) <{numbers}> {{ {nodes} }}")
    after = changed(model, ("list", "s"))
    assert not has_lists(after)
    assert_same(model, after, X)
