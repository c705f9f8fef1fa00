import numpy as np
import onnx
import pytest

from tests.fix.engines import advice_for, fixed, refusing
from tests.fix.remedies import model_of, operators
from tests.simulation.harness import simulate
from tests.support import run_on_ort

DETECTOR = """g (float[2,12,4] boxes, float[2,3,12] scores) => (float[] y)
    <int64[1] most = {{3}}, float[1] overlap = {{0.2}}, float[1] least = {{0.6}},
    int64 two = {{2}}> {{
    moved = Sin(boxes)  picks = NonMaxSuppression<center_point_box={}>
        (moved, scores, most, overlap, least)  {} }}"""
GATHERED = "anchors = Gather<axis=1>(picks, two)  y = Gather<axis=1>(moved, anchors)"
FIRST_THREE = """start = Constant<value_ints=[0]>()  first = Slice(picks, start, most)
    y = Cast<to=1>(first)"""
ENGINE = refusing("NonMaxSuppression", named=False)


def feeds(seed):
    rng = np.random.default_rng(seed)
    return {"boxes": rng.random((2, 12, 4), np.float32), "scores": rng.random((2, 3, 12), "f")}


@pytest.mark.parametrize("centred", [0, 1])
def test_the_rows_up_to_the_count_are_the_originals_and_the_rest_are_zeros(tmp_path, centred):
    model = model_of(DETECTOR.format(centred, GATHERED))
    fix = fixed(tmp_path / "f.onnx", model, feeds(0), ENGINE, nms_rows=20)
    assert fix.status == "fixed" and "over 20 boxes" in fix.costs[0]
    after = onnx.load(fix.path)
    assert "NonMaxSuppression" not in operators(after)
    for given in (*map(feeds, range(1, 5)), {**feeds(0), "scores": feeds(0)["scores"] / 2}):
        (rows, (count,)), (expected,) = run_on_ort(after, given), run_on_ort(model, given)
        np.testing.assert_array_equal(rows[:, :count], expected)
        assert rows.shape == (2, 20, 4) and not rows[:, count:].any()


@pytest.mark.parametrize(
    ("nodes", "rows", "said"),
    [
        (GATHERED, 4, "sample needs"),
        ("f = Cast<to=1>(picks)  y = ReduceMean(f)", 20, "ReduceMean 'y' is not known"),
        # A padded row's indices are zeros, and so change this maximum only if nothing is picked.
        ("f = Cast<to=1>(picks)  m = ReduceMax(f)  y = Sub(f, m)", 20, "ReduceMax 'm' is not"),
        ("n = Shape<end=1>(picks)  y = Cast<to=1>(n)", 20, "Cast 'y' is not known"),
        ("f = Flatten<axis=2>(picks)  y = Cast<to=1>(f)", 20, "not have one row for each box"),
        (FIRST_THREE, 20, "give their number to --pad-nms"),
    ],
)
def test_a_model_that_padding_would_change_is_not_written(tmp_path, nodes, rows, said):
    model = model_of(DETECTOR.format(0, nodes))
    fix = fixed(tmp_path / "f.onnx", model, feeds(0), ENGINE, nms_rows=rows)
    assert fix.status == "not fixed" and said in fix.attempts[-1].result


def test_a_slice_that_keeps_as_many_rows_as_are_padded_to_is_accepted(tmp_path):
    model = model_of(DETECTOR.format(0, FIRST_THREE))
    after = onnx.load(fixed(tmp_path / "f.onnx", model, feeds(0), ENGINE, nms_rows=3).path)
    np.testing.assert_array_equal(run_on_ort(after, feeds(1))[0], run_on_ort(model, feeds(1))[0])


def test_a_filter_before_the_suppression_is_named_as_the_cause(tmp_path):
    filtered = """sure = Greater(boxes, least)  hits = NonZero(sure)  places = Transpose(hits)
        some = GatherND(boxes, places)  top = ReduceSum(some)  moved = Mul(boxes, top)"""
    model = model_of(DETECTOR.format(0, GATHERED).replace("moved = Sin(boxes)", filtered))
    engine = refusing("NonMaxSuppression", "NonZero")
    fix = fixed(tmp_path / "f.onnx", model, feeds(0), engine, nms_rows=20)
    assert "it leaves NonZero 'hits'" in fix.attempts[-1].result and "--split" in fix.next_step


def test_without_the_flag_it_is_only_offered_and_no_build_flag_is_tried(tmp_path):
    model = model_of(DETECTOR.format(0, GATHERED))
    fix = fixed(tmp_path / "f.onnx", model, feeds(0), ENGINE)
    assert fix.status == "not fixed" and "--pad-nms" in fix.next_step and not fix.attempts
    assert "--pad-nms" in advice_for(model, feeds(0), ENGINE)


def test_suppression_in_two_ifs_is_one_finding_whatever_their_sizes():
    def branching(name, boxes, scores):
        return f"""{name} = If(flag) <then_branch = t () => (int64[?,3] {name}1) {{
            {name}1 = NonMaxSuppression({boxes}, {scores}, most) }},
            else_branch = e () => (int64[?,3] {name}2) {{ {name}2 = Identity(none) }}>"""

    model = model_of(
        f"""g (float[2,12,4] boxes, float[2,3,12] scores, bool flag) => (int64[] a, int64[] b)
        <int64[1] most = {{3}}, int64[1,3] none = {{0, 0, 0}}> {{
        more = Concat<axis=0>(boxes, boxes)  twice = Concat<axis=0>(scores, scores)
        {branching("a", "boxes", "scores")}  {branching("b", "more", "twice")} }}"""
    )
    (finding,) = simulate(model, {**feeds(0), "flag": np.array(True)}, ENGINE).findings
    assert [(node.name, node.inside) for node in finding.nodes] == [("a1", ("a",)), ("b1", ("b",))]
    assert finding.proven and "NonMaxSuppression in 2 places" in finding.summary
