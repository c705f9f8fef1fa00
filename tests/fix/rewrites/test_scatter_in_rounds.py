import dataclasses

import numpy as np
import pytest

from tests.fix.properties import (
    Node,
    applied,
    assert_holds,
    assert_passes_suite,
    on_ort,
)
from tests.fix.rewrites import test_scatter_by_mask


def draw(rng):
    node = test_scatter_by_mask.draw(rng)
    fixed = set()
    if node.op_type == "ScatterND":
        data, indices, _ = node.inputs
        row = range(indices.shape[-1] - data.ndim, 0)
        fixed = {(1, -1)} | {(position, axis) for position in (0, 2) for axis in row}
    return dataclasses.replace(node, may_be_free=True, fixed_axes=fixed)


def test_repeated_and_negative_indices_are_reduced_alike():
    assert_holds("scatter_in_rounds", draw, 16)


def test_the_node_suite_passes():
    plain = ("_axis", "negative", "test_scatternd", "mean")
    assert_passes_suite("scatter_in_rounds", "scatternd", "scatterelements", declined=plain)


@pytest.mark.parametrize("count", [0, 300])
def test_there_may_be_no_update_or_all_for_one_place(count):
    inputs = [np.ones(3, "f"), np.ones(count, int), np.ones(count, "f")]
    node = Node("ScatterElements", inputs, {"reduction": "add"})
    (y,) = on_ort(applied("scatter_in_rounds", node.model(free=True)), node.feeds)
    assert y.tolist() == [1, 1 + count, 1]
