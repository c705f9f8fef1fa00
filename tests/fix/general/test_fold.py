import numpy as np
import pytest

from tests.fix.remedies import SEEDS, assert_same, changed, floats, integers, model_of, operators


@pytest.mark.parametrize("seed", SEEDS)
def test_fixed_sizes_are_folded_and_free_ones_stay_free(seed):
    rng = np.random.default_rng(seed)
    start = rng.integers(-3, 3)
    model = model_of(
        f"""g (float[n,3,4] x) => (float[] y) {{ sizes = Shape<start={start}>(x)
            count = ReduceProd(sizes)  scale = Cast<to=1>(count)  root = Sqrt(w)
            y = Sum(x, scale, root) }}""",
        w=floats(rng, 4) ** 2,
    )
    after = changed(model, ("fold", "y"))
    assert "Sqrt" not in operators(after)
    assert ("Shape" in operators(after)) == (start % 3 == 0)
    for batch in (1, 5):
        assert_same(model, after, {"x": floats(rng, batch, 3, 4)})


def test_only_the_refused_quantiser_is_folded_and_metadata_stays():
    rng = np.random.default_rng(0)
    model = model_of(
        """g (float[2,3] x) => (float[] y) <float s = {0.01}> {
            w = DequantizeLinear(bytes, s)  b = DequantizeLinear(wide, s)  y = Gemm(x, w, b) }""",
        bytes=integers(rng, np.int8, 3, 4),
        wide=rng.integers(-9999, 9999, 4, np.int32),
    )
    model.metadata_props.add(key="author", value="someone")
    model.graph.node[2].metadata_props.add(key="namespace", value="head")
    assert changed(model, ("fold", "y")) is None
    after = changed(model, ("fold", "b"))
    assert operators(after) == ["DequantizeLinear", "Constant", "Gemm"]
    assert (after.metadata_props, after.graph.node[2]) == (
        model.metadata_props,
        model.graph.node[2],
    )
    assert_same(model, after, {"x": floats(rng, 2, 3)})


@pytest.mark.parametrize(
    "source",
    [
        "RandomNormal<shape=[2]>()",
        "ConstantOfShape(huge)",
        "acme.Table(huge)",
        "ConcatFromSequence<axis=0>(pieces)  pieces = SplitToSequence(huge)",
    ],
)
def test_what_is_random_huge_unknown_or_a_sequence_is_not_folded(source):
    text = f"g (float x) => (float[] y) {{ c = {source}  y = Add(x, c) }}"
    assert changed(model_of(text, huge=np.array([17_000_000])), ("fold", "y")) is None
