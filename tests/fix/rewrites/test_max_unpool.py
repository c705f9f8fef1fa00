import numpy as np

from tests.fix.properties import (
    Node,
    Weight,
    assert_holds,
    assert_passes_suite,
    floats,
    maybe,
    pick,
    sizes,
)


def draw(rng):
    rank = pick(rng, 1, 2, 3)
    x = floats(rng, 2, 2, *sizes(rng, rank))
    places = rng.permutation(x.size * 2**rank)[: x.size].reshape(x.shape)
    shape = maybe(rng, Weight(np.array([2, 2, *(2 * size + 1 for size in x.shape[2:])])))
    inputs = [x, places, shape] if shape else [x, places]
    return Node("MaxUnpool", inputs, {"kernel_shape": [2] * rank, "strides": [2] * rank})


def test_each_value_goes_back_to_its_place():
    assert_holds("max_unpool", draw, 6)


def test_the_node_suite_passes():
    assert_passes_suite("max_unpool", "maxunpool")
