import numpy as np

from tests.fix.properties import (
    MICROSOFT,
    Node,
    Weight,
    applied,
    assert_holds,
    declines,
    floats,
    maybe,
    on_ort,
    pick,
)
from tests.fix.rewrites.test_fused_attention import masks


def draw(rng):
    form, tokens = pick(rng, "self", "cached", "cross", "heads"), pick(rng, 1, 3)
    keys, earlier = tokens if form in ("self", "cached") else 5, 4 * (form == "cached")
    attributes = {"num_heads": 2, **pick(rng, {}, {"scale": 0.3}, {"mask_filter_value": -3.0})}
    attributes["unidirectional"] = pick(rng, 0, 1)
    shape = (2, 2, keys, 4) if form == "heads" else (2, keys, 8)
    inputs = [floats(rng, 2, tokens, 8), floats(rng, *shape), floats(rng, *shape)]
    inputs += [maybe(rng, Weight(floats(rng, 24))), pick(rng, *masks(rng, tokens, keys + earlier))]
    inputs.append(maybe(rng, floats(rng, pick(rng, 1, 2), 2, tokens, keys + earlier)))
    inputs += [floats(rng, 2, 2, earlier, 4) for _ in range(2) if earlier]
    outputs = (True,) * (3 if earlier or (form == "self" and pick(rng, 0, 1)) else 1)
    fixed = {(i, -1) for i in (0, 1, 2, 6, 7)} | {
        (i, 1) for i in (5, 6, 7, *[1, 2] * (form == "heads"))
    }
    return Node("MultiHeadAttention", inputs, attributes, outputs, fixed_axes=fixed, **MICROSOFT)


def test_self_cross_and_cached_attention_are_the_same():
    assert_holds("multi_head_attention", draw, 16)


def test_packed_heads_are_left_alone():
    node = Node(
        "MultiHeadAttention", [np.ones((1, 2, 2, 3, 4), "f")], {"num_heads": 2}, **MICROSOFT
    )
    assert declines("multi_head_attention", node)


def causal(queries, *more):
    """The share that each query gives to each of four keys."""
    inputs = [np.zeros((1, queries, 4), "f"), np.zeros((1, 4, 4), "f"), np.eye(4, dtype="f")[None]]
    attributes = {"num_heads": 1, "unidirectional": 1}
    node = Node("MultiHeadAttention", [*inputs, *more], attributes, **MICROSOFT)
    return on_ort(applied("multi_head_attention", node.model(free=True)), node.feeds)[0][0]


def test_a_decoding_step_sees_every_key_of_a_cache_that_was_joined_outside():
    assert causal(1).tolist() == [[0.25] * 4]


def test_padding_on_the_left_gives_no_nan():
    bias = np.tile(np.float32([-np.inf, -np.inf, 0, 0]), (1, 1, 4, 1))
    shares = causal(4, None, None, bias)
    assert np.isfinite(shares).all() and shares[2:].tolist() == [[0, 0, 1, 0], [0, 0, 0.5, 0.5]]
