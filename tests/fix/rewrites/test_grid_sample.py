import numpy as np
import pytest

from tests.fix.properties import (
    Node,
    applied,
    assert_holds,
    assert_passes_suite,
    declines,
    floats,
    on_ort,
    pick,
    sizes,
)


def draw(rng):
    inputs = [floats(rng, 2, 3, *sizes(rng, 2, 2, 7)), floats(rng, 2, *sizes(rng, 2), 2)]
    attributes = {"align_corners": pick(rng, 0, 1)}
    return Node("GridSample", inputs, attributes, opset=20, fixed_axes={(1, -1)})


def test_points_inside_and_outside_the_image_are_sampled_alike():
    assert_holds("grid_sample", draw, 6)


def test_the_node_suite_passes():
    others = ("bicubic", "nearest", "reflection", "volumetric")
    assert_passes_suite("grid_sample", "gridsample", declined=others, tolerance=1e-4)


@pytest.mark.parametrize(("padding", "left", "right"), [("border", 5, 8), ("zeros", 0, 0)])
@pytest.mark.parametrize("corners", [0, 1])
def test_a_point_however_far_away_takes_the_padding(padding, left, right, corners):
    """ONNX Runtime 1.32 gives the border twice, or not at all, from about ten million pixels."""
    image = np.arange(1, 13, dtype="f").reshape(1, 1, 3, 4)
    places = [-np.inf, -1e10, -1e7, -3, 3, 1e7, 1e10, np.inf, np.nan]
    grid = np.float32([[[[place, 0] for place in places]]])
    attributes = {"padding_mode": padding, "align_corners": corners}
    node = Node("GridSample", [image, grid], attributes, opset=20)
    (y,) = on_ort(applied("grid_sample", node.model()), node.feeds)
    assert y.ravel().tolist() == [left] * 4 + [right] * 4 + [left]


def test_cubic_sampling_is_left_alone():
    assert declines("grid_sample", draw(np.random.default_rng(0)).changed(mode="cubic"))
