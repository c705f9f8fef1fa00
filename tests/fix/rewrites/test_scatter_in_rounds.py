import numpy as np
import pytest

from tests.fix.properties import (
    Node,
    applied,
    assert_holds,
    assert_passes_suite,
    declines,
    draws,
    on_ort,
)
from tests.fix.rewrites import test_scatter_by_mask

draw = test_scatter_by_mask.draw


def test_repeated_and_negative_indices_are_reduced_alike():
    assert_holds("scatter_in_rounds", draw, 16)


def test_the_node_suite_passes():
    plain = ("_axis", "negative", "test_scatternd", "mean")
    assert_passes_suite("scatter_in_rounds", "scatternd", "scatterelements", declined=plain)


@pytest.mark.parametrize("count", [0, 300])
def test_there_may_be_no_update_or_all_for_one_place(count):
    inputs = [np.ones(3, "f"), np.ones(count, int), np.ones(count, "f")]
    node = Node("ScatterElements", inputs, {"reduction": "add"})
    (y,) = on_ort(applied("scatter_in_rounds", node.model()), node.feeds)
    assert y.tolist() == [1, 1 + count, 1]


def test_one_of_free_size_is_left_alone():
    assert declines("scatter_in_rounds", *draws(draw, 1), free=True)
