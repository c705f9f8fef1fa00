from pathlib import Path

import numpy as np
import pytest

from bisect_trt.graph.index import Graph
from tests.fix.properties import Node, Weight, assert_holds, declines, floats, pick, sizes


def draw(rng):
    ratio, training = pick(rng, (0, True), (0.5, False))
    inputs = [floats(rng, *sizes(rng, 2)), Weight(np.float32(ratio)), Weight(np.bool_(training))]
    return Node("Dropout", inputs, outputs=pick(rng, (True,), (True, True)))


def test_every_element_is_kept():
    assert_holds("idle_dropout", draw, 8)
    assert not Graph(draw(np.random.default_rng(0)).model(), Path()).random


@pytest.mark.parametrize("ratio", [None, Weight(np.float32(0.1)), np.zeros((), "f")])
def test_one_that_may_drop_something_is_random_and_left_alone(ratio):
    node = Node("Dropout", [np.ones(3, "f"), ratio, Weight(np.bool_(True))])
    assert declines("idle_dropout", node) and Graph(node.model(), Path()).random
