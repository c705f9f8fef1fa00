import dataclasses

import numpy as np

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


def draw(rng):
    op_type = pick(rng, "SkipLayerNormalization", "SkipSimplifiedLayerNormalization")
    dtype = pick(rng, np.float32, np.float32, np.float16)
    skip = pick(rng, (2, 3, 8), (1, 3, 8), (3, 8))
    inputs = [floats(rng, 2, 3, 8, dtype=dtype), floats(rng, *skip, dtype=dtype)]
    weights = [
        Weight(floats(rng, 8, dtype=dtype)) for _ in range(2 if "Simplified" in op_type else 3)
    ]
    inputs += [weights[0], *(maybe(rng, weight) for weight in weights[1:])]
    outputs = pick(rng, (True,), (True, False, False, True))
    attributes = pick(rng, {}, {"epsilon": 0.1})
    fixed = {(0, -1), (1, -1), (1, 0)} if skip[0] == 1 else {(0, -1), (1, -1)}
    return Node(op_type, inputs, attributes, outputs, fixed_axes=fixed, tied=True, **MICROSOFT)


def test_the_result_and_the_sum_are_the_same():
    assert_holds("skip_norm", draw)


def test_a_node_that_gives_its_statistics_is_left_alone():
    assert declines("skip_norm", dataclasses.replace(*draws(draw, 1), outputs=(True, True)))
