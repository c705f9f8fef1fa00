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


@pytest.mark.parametrize("seed", range(24))
def test_integer_products_give_the_same_integers(seed):
    rng = np.random.default_rng(seed)
    convolves, requantises = seed % 2, seed // 2 % 2
    channels = [4] * (seed // 4 % 2)
    x, w = ((2, 3, 6, 5), (4, 3, 2, 2)) if convolves else ((2, 3, 5), (5, 4))
    stated = f"<pads=[1,0,{rng.integers(2)},1], strides=[{rng.integers(1, 3)},1]>" * convolves
    operator = "Conv" if convolves else "MatMul"
    node = f"{operator}Integer{stated}(x, w, xz, wz)"
    if requantises:
        node = f"QLinear{operator}{stated}(x, xs, xz, w, ws, wz, ys, yz{', b' * convolves})"
    # ONNX Runtime takes one zero point for all the filters of a convolution.
    zero = integers(rng, np.uint8, *channels * (not convolves))
    model = model_of(
        f"g (uint8{list(x)} x) => ({'uint8' if requantises else 'int32'}[] y) {{ y = {node} }}",
        w=integers(rng, np.uint8, *w),
        wz=zero,
        ws=scales(rng, *channels),
        b=rng.integers(-999, 999, 4, np.int32),
        **{name: integers(rng, np.uint8) for name in ("xz", "yz")},
        xs=scales(rng),
        ys=8 * scales(rng),
    )
    after = changed(model, ("float arithmetic", "y"))
    assert operator in operators(after)
    assert_same(model, after, {"x": integers(rng, np.uint8, *x)}, 0)
