import numpy as np

from tests.fix.properties import MICROSOFT, Node, Weight, assert_holds, floats, pick


def draw(rng):
    turned, attributes = pick(rng, 8, 4), {"interleaved": pick(rng, 0, 1)}
    if turned < 8:
        attributes.update(rotary_embedding_dim=turned, num_heads=2)
    x = floats(rng, *pick(rng, (2, 3, 16), (2, 2, 3, 8)))
    positions = pick(rng, rng.integers(9, size=(2, 3)), np.array([4]))
    caches = [Weight(floats(rng, 12, turned // 2)) for _ in range(2)]
    fixed = {(0, -1), *[(1, 0)] * (positions.ndim == 1)}
    return Node(
        "RotaryEmbedding", [x, positions, *caches], attributes, fixed_axes=fixed, **MICROSOFT
    )


def test_whole_and_partial_heads_turn_alike():
    assert_holds("rotary_embedding", draw)
