import numpy as np
import onnx
import pytest

from tests.fix.remedies import SEEDS, assert_same, changed, declared, floats, model_of, operators
from tests.support import run_on_ort


def expanded(model, *names):
    return changed(model, *(("function body", name) for name in names or ("y",)))


@pytest.mark.parametrize("seed", SEEDS)
def test_attention_is_the_same_with_any_cache_mask_and_heads(seed):
    rng = np.random.default_rng(seed)
    batch, shared, group, rows, past, size = rng.integers(1, 4, 6)
    cached, masked, causal = rng.integers(2, size=3)
    feeds = {"q": floats(rng, batch, shared * group, rows, size)}
    feeds |= {name: floats(rng, batch, shared, rows, size) for name in "kv"}
    if masked:
        feeds["mask"] = floats(rng, rows, rows + past * cached)
    if cached:
        feeds |= {name: floats(rng, batch, shared, past, size) for name in ("pk", "pv")}
    inputs = f"q, k, v{', mask' if masked else ', ' * cached}{', pk, pv' * cached}"
    given = declared(feeds).replace(
        ",k2,", ",q2,"
    )  # Else ONNX Runtime's causal mask is not ONNX's.
    outputs = ["y", *["keys", "values"] * cached]
    model = model_of(
        f"g ({given}) => ({', '.join(f'float[] {name}' for name in outputs)}) {{"
        f"{', '.join(outputs)} = Attention<is_causal={causal}, softcap={rng.choice([0.0, 2.0])}>"
        f"({inputs}) }}",
        23,
    )
    after = expanded(model)
    assert "Attention" not in operators(after)
    assert_same(model, after, feeds)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_normalisation_keeps_its_defaults_and_its_extra_outputs(seed):
    rng = np.random.default_rng(seed)
    shape = rng.integers(2, 5, rng.integers(2, 5))
    axis = rng.integers(-len(shape), len(shape))
    stated = f"<axis={axis}, epsilon=0.1>" * (seed % 2)
    feeds = {"x": floats(rng, *shape), "w": floats(rng, *shape[axis if stated else -1 :])}
    model = model_of(
        f"g ({declared(feeds)}) => (float[] y, float[] spread) {{"
        f"y, mean, spread = LayerNormalization{stated}(x, w) }}",
        rng.choice([17, 18, 21]),
    )
    model.graph.node[0].output[1] = ""
    for actual, expected in zip(
        *(run_on_ort(m, feeds) for m in (expanded(model), model)), strict=True
    ):
        np.testing.assert_allclose(actual, expected, 1e-3, 1e-3)


@pytest.mark.parametrize("seed", SEEDS)
def test_a_function_within_a_function_is_expanded_in_turn(seed):
    rng = np.random.default_rng(seed)
    feeds = {"x": floats(rng, 4, 3, 2), "t": rng.integers(3, size=(4, 2)), "w": floats(rng, 3) ** 2}
    stated = f'reduction="{rng.choice(["none", "sum", "mean"])}"' + ", ignore_index=1" * (seed % 2)
    model = model_of(
        f"g ({declared(feeds)}) => (float[] y) {{ y = SoftmaxCrossEntropyLoss<{stated}>(x, t, w) }}"
    )
    after = expanded(model, "y", "y/NegativeLogLikelihoodLoss")
    assert not [name for name in operators(after) if "Loss" in name]
    assert_same(model, after, feeds)


@pytest.mark.parametrize("batch", [1, 2])
def test_two_bodies_with_branches_stay_apart_and_keep_a_batch_of_one(batch):
    feeds = {"theta": floats(np.random.default_rng(0), batch, 2, 3)}
    model = model_of(
        "g (float[n,2,3] theta) => (float[] z) { y = AffineGrid(theta, size) "
        "other = AffineGrid<align_corners=1>(theta, size)  z = Sub(y, other) }",
        size=np.array([batch, 1, 4, 5]),
    )
    after = expanded(model, "y", "other")
    assert "If" in operators(after)
    assert_same(model, after, feeds)


def test_an_operator_with_no_body_is_left_alone():
    assert expanded(model_of("g (float[2,2] x) => (float y) { y = Det(x) }")) is None


def test_no_cast_is_left_that_keeps_the_type():
    feeds = {"q": floats(np.random.default_rng(0), 1, 2, 3, 4).astype(np.float16)}
    model = model_of(f"g ({declared(feeds)}) => (float16[] y) {{ y = Attention(q, q, q) }}", 23)
    after = onnx.shape_inference.infer_shapes(expanded(model)).graph
    types = {v.name: v.type.tensor_type.elem_type for v in (*after.input, *after.value_info)}
    casts = [node for node in after.node if node.op_type == "Cast"]
    assert casts and all(types[node.input[0]] != node.attribute[0].i for node in casts)
    assert_same(model, expanded(model), feeds, 1e-2)
