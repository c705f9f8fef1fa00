import numpy as np
import pytest

from tests.fix.remedies import SEEDS, assert_same, changed, floats, integers, model_of, operators


def scales(rng, *shape):
    return np.asarray(rng.uniform(0.01, 0.03, shape), np.float32)


@pytest.mark.parametrize("seed", SEEDS)
def test_pairs_round_and_saturate_as_before_along_any_axis(seed):
    rng = np.random.default_rng(seed)
    dtype, axis = rng.choice([np.int8, np.uint8, np.int16]), rng.integers(-3, 3)
    shape = [(2, 3, 4)[axis]] * (seed % 2)
    given = "s, z" if seed % 3 else "s"
    model = model_of(
        f"""g (float[2,3,4] x) => (float[] y) {{ q = QuantizeLinear<axis={axis}>(x, {given})
            d = DequantizeLinear<axis={axis}>(q, {given})  wq = QuantizeLinear(w, ws)
            wd = DequantizeLinear(wq, ws)  y = MatMul(d, wd) }}""",
        s=scales(rng, *shape),
        z=integers(rng, dtype, *shape),
        w=floats(rng, 4, 5),
        ws=scales(rng),
    )
    feeds = {"x": 3 * floats(rng, 2, 3, 4)}
    folded, arithmetic = (changed(model, (k, "y")) for k in ("float weights", "float arithmetic"))
    assert [operators(m).count("QuantizeLinear") for m in (folded, arithmetic)] == [1, 0]
    assert_same(model, folded, feeds)
    assert_same(model, arithmetic, feeds)
