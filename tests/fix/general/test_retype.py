import numpy as np
import onnx
import pytest

from tests.fix.remedies import SEEDS, assert_same, changed, declared, floats, integers, model_of


def inner_types(model):
    inferred = onnx.shape_inference.infer_shapes(model).graph.value_info
    return {onnx.TensorProto.DataType.Name(v.type.tensor_type.elem_type) for v in inferred}


@pytest.mark.parametrize("seed", range(24))
def test_a_chain_of_narrow_integers_wraps_around_as_before(seed):
    rng = np.random.default_rng(seed)
    dtype = np.dtype(rng.choice(["int8", "uint8", "int16", "uint16", "uint32"]))
    first, second = rng.choice(["Add", "Sub", "Mul", "Div", "Mod", "BitwiseXor"], 2)
    feeds = {"x": integers(rng, dtype, *rng.integers(1, 5, 2), 6)}
    model = model_of(
        f"g ({declared(feeds)}) => ({dtype}[] y, float[] z) {{ a = {first}(x, w) "
        f"b = Transpose<perm=[1,0,2]>(a)  y = {second}(b, w)  z = Cast<to=1>(a) }}",
        w=integers(rng, dtype, 6) // 4 * 4 + 2,  # Never 0 or -1, by which nothing can be divided.
    )
    after = changed(model, ("wider", "b"))
    assert dtype.name.upper() not in inner_types(after)
    assert_same(model, after, feeds, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_booleans_and_bytes_are_picked_from_in_a_type_that_the_operator_takes(seed):
    rng = np.random.default_rng(seed)
    feeds = {"x": integers(rng, np.uint8, 1, 2, 5, 5), "m": rng.random((3, 4)) < 0.7}
    model = model_of(
        f"g ({declared(feeds)}) => (uint8[] y, int64[] at, bool[] z) {{ y, at = MaxPool"
        f"<kernel_shape=[2,{rng.integers(1, 4)}], pads=[{seed % 2},0,0,0]>(x) "
        f"z = {rng.choice(['ReduceMin', 'ReduceMax'])}(m, axes) }}",
        axes=np.array([seed % 2]),
    )
    after = changed(model, ("wider", "y", "z"))
    assert {"FLOAT", "INT32"} <= inner_types(after)
    assert_same(model, after, feeds, 0)


@pytest.mark.parametrize("seed", SEEDS)
def test_values_that_fit_are_the_same_in_32_bits_or_in_floats(seed):
    rng = np.random.default_rng(seed)
    feeds = {"i": rng.integers(-99, 99, (3, 3)), "d": floats(rng, 3).astype(float)}
    whole = rng.choice(["MatMul(i, i)", "CumSum(i, axis)", "Max(i, i)", "ReduceSum(i)"])
    model = model_of(
        f"g ({declared(feeds)}) => (int64[] y, double[] z) {{ y = {whole}  z = Exp(d) }}",
        axis=np.array(seed % 2),
    )
    assert_same(model, changed(model, ("narrower", "y", "z")), feeds)
    assert_same(model, changed(model, ("floats", "y")), feeds, 0)


@pytest.mark.parametrize("node", ["Div(x, x)", "BitwiseNot(x)", "NonZero(x)"])
def test_an_operator_whose_result_hangs_on_the_type_is_not_made_float(node):
    model = model_of(f"g (int64[3] x) => (int64[] y) {{ y = {node} }}")
    assert changed(model, ("floats", "y")) is None
