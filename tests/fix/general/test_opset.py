import numpy as np
import pytest

from tests.fix.remedies import SEEDS, assert_same, changed, floats, model_of


@pytest.mark.parametrize("seed", SEEDS)
def test_the_whole_model_is_the_same_in_another_opset(seed):
    rng = np.random.default_rng(seed)
    opset, axis = rng.choice([9, 10, 11, 12, 13]), rng.integers(3)
    model = model_of(
        f"""g (float[n,3,4] x) => (float[] z) {{ a = Softmax<axis={axis}>(x)
            y = ReduceMean<axes=[{axis}]>(a)  z = Mul(y, a) }}""",
        opset,
    )
    model.graph.node[2].metadata_props.add(key="namespace", value="head")
    after = changed(model, ("opset", "y"))
    assert after.opset_import[0].version == 18
    assert after.graph.node[-1].metadata_props == model.graph.node[2].metadata_props
    assert_same(model, after, {"x": floats(rng, rng.integers(1, 4), 3, 4)})


def test_a_newer_form_is_converted_back_for_an_older_parser():
    model = model_of("g (float[2,3] x) => (float[] y) { y = ReduceMax(x, a) }", 18, a=np.array([1]))
    after = changed(model, ("opset", "y"))
    assert after.opset_import[0].version == 17
    assert_same(model, after, {"x": np.eye(2, 3, dtype=np.float32)})


def test_it_is_not_offered_where_the_node_would_stay_as_it_is():
    model = model_of("g (float[2] x) => (int64[] y) { y = NonZero(x) }", 11)
    assert changed(model, ("opset", "y")) is None
