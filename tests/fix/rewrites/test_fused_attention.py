import numpy as np
import pytest

from tests.fix.properties import (
    MICROSOFT,
    Node,
    Weight,
    assert_holds,
    declines,
    draws,
    floats,
    maybe,
    pick,
)


def masks(rng, tokens, total):
    """Every form of mask, for a batch of two. The first key is always visible."""
    ends = rng.integers(1, total + 1, 2)
    full = np.maximum(rng.integers(2, size=(2, tokens, total)), np.arange(total) == 0)
    return [None, *(np.int32(mask) for mask in (ends, full[:, 0], full))]


def draw(rng):
    heads, tokens, earlier = pick(rng, 1, 2), pick(rng, 1, 3, 4), pick(rng, 0, 0, 3)
    attributes = {"num_heads": heads, "unidirectional": pick(rng, 0, 1)}
    attributes.update(pick(rng, {}, {"scale": 0.3}, {"mask_filter_value": -3.0}))
    widths = [8, 8, 8] if earlier else pick(rng, [8, 8, 8], [8, 8, 4])
    if widths[2] != 8:
        attributes["qkv_hidden_sizes"] = widths
    inputs = [
        floats(rng, 2, tokens, 6),
        Weight(floats(rng, 6, sum(widths)) / 3),
        Weight(floats(rng, sum(widths))),
    ]
    inputs.append(pick(rng, *masks(rng, tokens, tokens + earlier)))
    if earlier:
        inputs.append(floats(rng, 2, 2, heads, earlier, 8 // heads))
    else:
        inputs += [None, maybe(rng, floats(rng, pick(rng, 1, 2), heads, tokens, tokens))]
    fixed = {(0, 2), (4, 0), (4, 2), (4, 4), (5, 1)}
    return Node(
        "Attention",
        inputs,
        attributes,
        (True,) * (2 if earlier else 1),
        fixed_axes=fixed,
        **MICROSOFT,
    )


def test_every_mask_and_a_cache_give_the_same_attention():
    assert_holds("fused_attention", draw, 16)


def test_a_mask_may_give_starts_as_well_as_ends():
    def with_starts(rng):
        inputs = [floats(rng, 2, 5, 6), Weight(floats(rng, 6, 12)), Weight(floats(rng, 12))]
        return Node("Attention", [*inputs, np.int32([4, 5, 1, 2])], {"num_heads": 2}, **MICROSOFT)

    assert_holds("fused_attention", with_starts, 1)


@pytest.mark.parametrize("attribute", ["do_rotary", "past_present_share_buffer", "newer_than_us"])
def test_an_attribute_that_is_not_understood_declines(attribute):
    assert declines("fused_attention", draws(draw, 1)[0].changed(**{attribute: 1}))
