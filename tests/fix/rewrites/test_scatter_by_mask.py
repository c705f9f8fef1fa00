import numpy as np

from tests.fix.properties import (
    Node,
    assert_holds,
    assert_passes_suite,
    declines,
    draws,
    floats,
    pick,
    sizes,
)


def draw(rng):
    shape, dtype = sizes(rng, pick(rng, 1, 2, 3), 2, 4), pick(rng, np.float32, np.float32, np.int64)
    attributes = {"reduction": pick(rng, "add", "mul", "max", "min")}
    if op_type := pick(rng, "ScatterND", ""):
        depth, count = rng.integers(len(shape)) + 1, sizes(rng, pick(rng, 1, 2), 2, 4)
        bounds = np.array(shape[:depth])
        places, updates = rng.integers(-bounds, bounds, (*count, depth)), [*count, *shape[depth:]]
    else:
        attributes["axis"] = axis = int(rng.integers(-len(shape), len(shape)))
        updates = [int(rng.integers(size)) + 1 for size in shape]
        updates[axis] = 7
        places = rng.integers(-shape[axis], shape[axis], updates).astype(pick(rng, "i4", "i8"))
    data, updates = ((floats(rng, *each) * 2).astype(dtype) for each in (shape, updates))
    return Node(
        op_type or "ScatterElements", [data, places, updates], attributes, may_be_free=False
    )


def test_repeated_and_negative_indices_are_reduced_alike():
    assert_holds("scatter_by_mask", draw, 20)


def test_the_node_suite_passes():
    plain = ("_axis", "negative", "test_scatternd", "mean")
    assert_passes_suite("scatter_by_mask", "scatternd", "scatterelements", declined=plain)


def test_a_large_scatter_or_one_of_free_size_is_left_alone():
    inputs = [np.ones(5000, "f"), np.zeros(5000, int), np.ones(5000, "f")]
    assert declines("scatter_by_mask", Node("ScatterElements", inputs, {"reduction": "add"}))
    assert declines("scatter_by_mask", *draws(draw, 1), free=True)
