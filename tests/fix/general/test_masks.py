import numpy as np
import pytest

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


@pytest.mark.parametrize(
    "text",
    [
        PICKED.format("new = Softmax(rows)  y = ScatterND(x, places, new)"),
        PICKED.format('new = Exp(rows)  y = ScatterND<reduction="add">(x, places, new)'),
        BY_ELEMENT,
    ],
)
def test_rows_that_are_scattered_back_need_no_nonzero(text):
    after = changed(model := model_of(text), ("mask", "hits"))
    assert "NonZero" not in operators(after)
    assert_same(model, after, X)


def test_rows_that_reach_an_output_are_left_alone():
    assert changed(model_of(PICKED.format("y = Neg(rows)")), ("mask", "hits")) is None


def test_rows_that_affect_each_other_are_caught_though_the_sample_picks_all():
    model = model_of(PICKED.format("new = Softmax<axis=0>(rows)  y = ScatterND(x, places, new)"))
    said = objection(model, changed(model, ("mask", "hits")), {"x": np.abs(X["x"])})
    assert "a mask that picks half of the rows" in said
