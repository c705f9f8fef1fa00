import numpy as np

from tests.fix.properties import (
    Node,
    Weight,
    assert_holds,
    assert_passes_suite,
    floats,
    pick,
    sizes,
)


def draw(rng):
    x = floats(rng, *sizes(rng, pick(rng, 2, 3, 4), 1, 5))
    x = pick(rng, np.where(x > 1, np.inf, x), (x * 9).astype(np.int64), x > 0)
    k = np.array(rng.integers(-5, 6))
    return Node(
        "Trilu", [x, *pick(rng, [], [Weight(k)], [k])], pick(rng, {}, {"upper": 0}, {"upper": 1})
    )


def test_either_side_of_any_diagonal_is_kept():
    assert_holds("trilu", draw)


def test_the_node_suite_passes():
    assert_passes_suite("trilu", "trilu")
