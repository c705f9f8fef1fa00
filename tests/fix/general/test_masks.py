import numpy as np
import pytest

from bisect_trt.fix.general import masks
from tests.fix.equivalence import objection
from tests.fix.remedies import assert_same, changed, floats, model_of, operators

X = {"x": floats(np.random.default_rng(0), 2, 5, 4)}
PICKED = """g (float[n,m,4] x) => (float[n,m,4] y) <float zero = {{0}}, int64 first = {{0}},
    int64[1] rows_axis = {{0}}, int64[1] flat = {{-1}}> {{
    gate = Gather<axis=2>(x, first)  mask = Greater(gate, zero)  hits = NonZero(mask)
    places = Transpose(hits)  rows = GatherND(x, places)  {} }}"""
# As PyTorch exports `y[mask] = f(x[mask])`, with a second NonZero.
BY_ELEMENT = """g (float[n,m,4] x) => (float[n,m,4] y)
    <float zero = {0}, int64[1] start = {0}> {
    mask = Greater(x, zero)  hits = NonZero(mask)  places = Transpose(hits)
    picked = GatherND(x, places)  roots = Sqrt(picked)  sizes = Shape(x)  wide = Expand(mask, sizes)
    again = NonZero(wide)  aims = Transpose(again)  count = Shape<end=1>(aims)
    updates = Slice(roots, start, count)  y = ScatterND(x, aims, updates) }"""
# As it exports `y[mask] = f(y[mask])` with a mask of rows, which it expands for the second.
BY_ROW = """last = Constant<value_ints=[2]>()  other = Greater(gate, {})
    deep = Unsqueeze(other, last)  sizes = Shape(x)  wide = Expand(deep, sizes)
    again = NonZero(wide)  aims = Transpose(again)  count = Shape<end=1>(aims)  new = Softmax(rows)
    all = Reshape(new, flat)  updates = Slice(all, rows_axis, count)
    y = ScatterND(x, aims, updates)"""


@pytest.mark.parametrize(
    "text",
    [
        PICKED.format("new = Softmax(rows)  y = ScatterND(x, places, new)"),
        PICKED.format('new = Exp(rows)  y = ScatterND<reduction="add">(x, places, new)'),
        BY_ELEMENT,
        PICKED.format(BY_ROW.format("zero")),
        PICKED.format(BY_ROW.format("zero").replace("Unsqueeze(other", "Unsqueeze(mask")),
    ],
)
def test_rows_that_are_scattered_back_need_no_nonzero(text):
    after = changed(model := model_of(text), ("mask", "hits"))
    assert "NonZero" not in operators(after)
    assert_same(model, after, X)


def test_rows_that_reach_an_output_are_left_alone():
    assert changed(model_of(PICKED.format("y = Neg(rows)")), ("mask", "hits")) is None


@pytest.mark.parametrize(
    "nodes",
    [
        "top = ReduceSum(rows)  new = Min(rows, top)  y = ScatterND(x, places, new)",
        # The updates are those of another mask.
        "low = Constant<value_float=1e-9>()  " + BY_ROW.format("low"),
        # Several elements of the mask share each place.
        """images = Gather<axis=1>(places, rows_axis)  whole = GatherND(x, images)
        new = Neg(whole)  y = ScatterND(x, images, new)""",
    ],
    ids=range(3),
)
def test_a_mask_is_declined_from_the_operators_whatever_the_samples_pick(nodes):
    assert changed(model_of(PICKED.format(nodes)), ("mask", "hits")) is None


def test_the_cross_check_also_catches_rows_that_affect_each_other(monkeypatch):
    monkeypatch.setattr(masks, "_puts_rows_back", lambda *_: True)
    model = model_of(PICKED.format("new = Softmax<axis=0>(rows)  y = ScatterND(x, places, new)"))
    said = objection(model, changed(model, ("mask", "hits")), {"x": np.abs(X["x"])})
    assert "a mask that picks half of the rows" in said
