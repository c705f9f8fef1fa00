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
    x = (floats(rng, *sizes(rng, 2, 1, 9)) * 2).astype(pick(rng, np.float32, np.int32))
    attributes = {"exclusive": pick(rng, 0, 1), "reverse": pick(rng, 0, 1)}
    axis = pick(rng, 0, 1, -1)
    return Node(
        "CumProd", [x, Weight(np.array(axis))], attributes, opset=26, fixed_axes={(0, axis)}
    )


def test_products_run_either_way_with_or_without_their_own_place():
    assert_holds("cumulative_product", draw, 8)


def test_the_node_suite_passes():
    assert_passes_suite("cumulative_product", "cumprod", declined=("cumprod_1d", "axis"))
