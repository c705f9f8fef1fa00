import numpy as np

from tests.fix.properties import MICROSOFT, Node, Weight, assert_holds, floats, maybe, pick


def draw(rng):
    tokens, segments, positions = (rng.integers(n, size=(2, 5), dtype=np.int32) for n in (9, 2, 7))
    words, places, kinds = (Weight(floats(rng, n, 8)) for n in (9, 12, 2))
    segments, kinds = pick(rng, (segments, kinds), (None, None))
    mask = maybe(rng, np.int32(np.arange(5) < rng.integers(1, 6, (2, 1))))
    inputs = [
        tokens,
        segments,
        words,
        places,
        kinds,
        Weight(floats(rng, 8)),
        Weight(floats(rng, 8)),
    ]
    inputs += [mask, pick(rng, None, positions, positions[:1])]
    outputs = pick(rng, (True, True), (True, True, True))
    return Node(
        "EmbedLayerNormalization", inputs, pick(rng, {}, {"epsilon": 0.1}), outputs, **MICROSOFT
    )


def test_the_embedding_and_the_lengths_are_the_same():
    assert_holds("embed_norm", draw, 8)
