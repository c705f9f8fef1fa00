import numpy as np
import pytest

from tests.fix.equivalence import op_types
from tests.fix.properties import (
    Node,
    applied,
    assert_holds,
    assert_holds_anywhere,
    assert_passes_suite,
    declines,
    floats,
    on_ort,
    pick,
    sizes,
)


def draw(rng):
    rank, op_type = pick(rng, 1, 2, 2, 3), pick(rng, "AveragePool", "LpPool", "MaxPool")
    kernel, dilations = sizes(rng, rank, 1, 3), sizes(rng, rank, 1, 2)
    attributes = {"kernel_shape": kernel, "strides": sizes(rng, rank, 1, 3)}
    if rng.random() < 0.25:
        attributes["auto_pad"] = pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")
        attributes["strides"] = np.minimum(attributes["strides"], kernel).tolist()
    else:
        pads = [int(rng.integers(size)) for size in kernel * 2]
        attributes.update(pads=pads, dilations=dilations, ceil_mode=pick(rng, 0, 1, 1))
    x, outputs = floats(rng, 2, 2, *sizes(rng, rank, 5, 9)), (True,)
    if op_type == "AveragePool":
        attributes["count_include_pad"] = pick(rng, 0, 1)
    elif op_type == "LpPool":
        attributes["p"] = pick(rng, 1, 2, 3)
    else:
        x = pick(rng, x, x.round(), (x * 20).astype(np.int8))  # The last two have ties.
        attributes["storage_order"], outputs = pick(rng, 0, 1), pick(rng, (True,), (True, True))
    return Node(op_type, [x], attributes, outputs)


def test_every_kind_of_window_is_pooled_alike():
    assert_holds("pooling", draw, 24)


def test_the_node_suite_passes():
    assert_passes_suite(
        "pooling",
        "averagepool",
        "lppool",
        "maxpool",
        declined=("dilations_same",),
        disputed=("include_pad_is_1_ceil_mode_is_True",),
        tolerance=1e-3,
    )


def test_the_indices_cost_nothing_unless_they_are_read():
    node = Node("MaxPool", [np.ones((1, 1, 9), "f")], {"kernel_shape": [2], "dilations": [2]})
    assert op_types(applied("pooling", node.model())) == [
        "Constant",
        "Gather",
        "Constant",
        "ReduceMax",
    ]


def test_same_padding_with_a_dilation_is_left_alone():
    attributes = {"kernel_shape": [2], "dilations": [2], "auto_pad": "SAME_UPPER"}
    assert declines("pooling", Node("MaxPool", [np.ones((1, 1, 9), "f")], attributes))


@pytest.mark.parametrize("op_type", ["AveragePool", "LpPool", "MaxPool"])
def test_dilated_windows_hold_down_to_one_pixel(op_type):
    attributes = {"kernel_shape": [2, 3], "dilations": [2, 2], "pads": [1, 2, 1, 2], "ceil_mode": 1}
    x = floats(np.random.default_rng(0), 1, 2, 5, 6)
    assert_holds_anywhere("pooling", Node(op_type, [x], attributes))


def test_a_window_that_is_wider_than_the_image_gives_nothing_under_ceil_mode():
    attributes = {"kernel_shape": [2], "dilations": [2], "strides": [2], "ceil_mode": 1}
    node = Node("AveragePool", [np.ones((1, 1, 1), "f")], attributes)
    assert on_ort(applied("pooling", node.model(free=True)), node.feeds)[0].shape == (1, 1, 0)
