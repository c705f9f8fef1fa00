import numpy as np

from tests.fix.properties import (
    MICROSOFT,
    Node,
    Weight,
    assert_holds,
    declines,
    draws,
    floats,
    pick,
)


def draw(rng):
    (heads, shared), width = pick(rng, (4, 2), (2, 2), (3, 1)), 16
    batch, tokens, earlier = pick(rng, (2, 4, 0), (2, 1, 5), (1, 3, 4))
    lengths = np.full(batch, tokens + earlier, np.int32)
    lengths[1:] -= pick(rng, 0, 2)
    parts = [floats(rng, batch, tokens, count * width) for count in (heads, shared, shared)]
    inputs = pick(rng, parts, [np.concatenate(parts, 2), None, None])
    room = pick(rng, earlier, 9)
    inputs += [floats(rng, batch, shared, room, width) if room else None for _ in range(2)]
    inputs += [lengths - 1, Weight(np.int32(tokens + earlier))]
    attributes = {"num_heads": heads, "kv_num_heads": shared}
    attributes.update(pick(rng, {}, {"scale": 0.1}, {"softcap": 1.5}, {"local_window_size": 2}))
    if pick(rng, 0, 1):
        attributes.update(do_rotary=1, rotary_interleaved=pick(rng, 0, 1))
        inputs += [Weight(floats(rng, 12, width // 2)) for _ in range(2)]
    fixed = {(i, -1) for i in range(5)} | {(3, 1), (4, 1), *((i, 1) for i in range(3))}
    return Node(
        "GroupQueryAttention", inputs, attributes, (True,) * 3, fixed_axes=fixed, **MICROSOFT
    )


def test_prompts_and_later_tokens_give_the_same_attention_and_cache():
    assert_holds("group_query_attention", draw, 12)


def test_a_quantised_cache_is_left_alone():
    assert declines("group_query_attention", draws(draw, 1)[0].changed(kv_cache_bit_width=8))
