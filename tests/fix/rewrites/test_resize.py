import numpy as np
import pytest

from tests.fix.properties import (
    Node,
    Weight,
    applied,
    assert_close,
    assert_holds,
    assert_passes_suite,
    declines,
    floats,
    on_ort,
    pick,
    sizes,
)

COORDINATES = (
    "half_pixel pytorch_half_pixel half_pixel_symmetric align_corners asymmetric tf_crop_and_resize"
)


def draw(rng):
    mode, coordinates = pick(rng, "linear", "cubic", "nearest"), pick(rng, *COORDINATES.split())
    attributes = {
        "mode": mode,
        "coordinate_transformation_mode": coordinates,
        "axes": pick(rng, [2, 3], [3, 2]),
    }
    if mode == "nearest":
        attributes["coordinate_transformation_mode"] = coordinates.removesuffix("_symmetric")
        attributes["nearest_mode"] = pick(
            rng, "round_prefer_floor", "round_prefer_ceil", "floor", "ceil"
        )
    else:
        attributes["antialias"] = pick(rng, 1, 1, 0)
        attributes["exclude_outside"] = pick(rng, 0, 1) * (
            mode == "cubic" or attributes["antialias"]
        )
        attributes["cubic_coeff_a"] = pick(rng, -0.75, -0.5)
    x, roi = floats(rng, 2, 2, *sizes(rng, 2, 8, 12)), None
    if coordinates == "tf_crop_and_resize":
        roi = Weight(np.float32([*rng.uniform(-0.2, 0.4, 2), *rng.uniform(0.6, 1.2, 2)]))
        attributes["extrapolation_value"] = 3.0
    if pick(rng, 0, 1):
        inputs = [x, roi, Weight(np.float32(rng.uniform(0.3, 0.9, 2) + rng.integers(2, size=2)))]
    else:
        inputs = [x, roi, None, Weight(rng.choice([3, 4, 5, 7, 13, 16, 21], 2))]
        attributes["keep_aspect_ratio_policy"] = pick(rng, "stretch", "not_larger", "not_smaller")
    return Node("Resize", inputs, attributes, may_be_free=mode != "nearest")


def test_every_filter_and_coordinate_mode_gives_the_same_pixels():
    assert_holds("resize", draw, 24)


def test_the_node_suite_passes():
    assert_passes_suite("resize", "resize")


def test_a_region_that_comes_with_the_input_crops_one_plane_alike():
    def one_plane(rng):
        roi = np.float32([rng.uniform(-0.2, 0.4, 4), rng.uniform(0.6, 1.2, 4)]).reshape(-1)
        inputs = [floats(rng, 1, 1, 6, 7), roi, None, Weight(np.int64([1, 1, 4, 9]))]
        attributes = {"mode": "linear", "coordinate_transformation_mode": "tf_crop_and_resize"}
        return Node("Resize", inputs, attributes, may_be_free=False)

    assert_holds("resize", one_plane, 6)


def test_scales_that_come_with_the_input_are_left_alone():
    assert declines(
        "resize", Node("Resize", [np.ones((4, 4), "f"), None, np.ones(2, "f")], {"mode": "linear"})
    )


@pytest.mark.parametrize(
    ("scale", "attributes"),
    [
        (1.1, {"mode": "linear", "antialias": 1}),
        (0.77, {"mode": "nearest", "coordinate_transformation_mode": "half_pixel_symmetric"}),
    ],
)
def test_forms_on_which_onnx_and_its_runtime_differ_are_left_alone(scale, attributes):
    inputs = [np.ones((7, 7), "f"), None, Weight(np.float32([1, scale]))]
    assert declines("resize", Node("Resize", inputs, attributes))


@pytest.mark.parametrize("antialias", [0, 1])
@pytest.mark.parametrize("shape", [(6, 15), (6, 6), (30, 3)])
def test_a_free_side_that_keeps_its_size_is_treated_as_the_reference_treats_it(shape, antialias):
    x = floats(np.random.default_rng(0), 1, 1, *shape)
    attributes = {"mode": "linear", "antialias": antialias, "axes": [2, 3]}
    node = Node("Resize", [x, None, Weight(np.float32([1.05, 1.1]))], attributes)
    changed = applied("resize", node.model(free=True))
    assert_close(on_ort(changed, node.feeds), on_ort(node.model(), node.feeds), 1e-5, shape)
