import numpy as np

from tests.fix.properties import Node, Weight, assert_holds, declines, floats, pick


def draw(rng):
    axis, count = pick(rng, 0, -1), pick(rng, 3841, 8000)
    x = floats(rng, *((8000, 2) if axis == 0 else (2, 8000)))
    x = pick(rng, x, np.round(x), np.where(x < 0.5, -np.inf, x))
    attributes = {"axis": axis, "largest": pick(rng, 0, 1)}
    inputs = [x, Weight(np.int64([count]))]
    return Node("TopK", inputs, attributes, (True, True), fixed_axes=[(0, axis)])


def test_the_rounds_give_the_same_order_even_of_ties_and_infinities():
    assert_holds("large_top_k", draw, 6)


def test_one_within_the_limit_is_left_alone():
    node = Node("TopK", [np.ones(4000, np.float32), Weight(np.int64([3840]))], {}, (True, True))
    assert declines("large_top_k", node)
