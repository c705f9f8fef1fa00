import numpy as np

from tests.fix.properties import Node, assert_holds, assert_passes_suite, declines, floats, pick


def draw(rng):
    x, count, opset = floats(rng, pick(rng, 1, 2), 3, 7, 9), pick(rng, 1, 5), pick(rng, 11, 16, 19)
    corners = rng.uniform(-4, 12, (count, 2))
    boxes = np.float32(np.hstack([corners, corners + rng.uniform(0, 14, (count, 2))]))
    attributes = {
        "output_height": pick(rng, 1, 3),
        "output_width": pick(rng, 2, 4),
        "sampling_ratio": pick(rng, 0, 0, 1, 2),
        "spatial_scale": pick(rng, 1.0, 0.5),
    }
    if attributes["sampling_ratio"]:
        attributes["mode"] = pick(rng, "avg", "max")
    if opset >= 16:
        attributes |= pick(rng, {}, {"coordinate_transformation_mode": "output_half_pixel"})
    inputs = [x, boxes, rng.integers(0, len(x), count)]
    return Node("RoiAlign", inputs, attributes, opset=opset, fixed_axes=[(1, 1)], tied=True)


def test_boxes_inside_and_beyond_the_image_are_pooled():
    assert_holds("roi_align", draw, 16)


def test_a_maximum_over_as_many_samples_as_each_box_needs_is_declined():
    assert declines(
        "roi_align", draw(np.random.default_rng(0)).changed(mode="max", sampling_ratio=0)
    )


def test_the_node_suite_passes():
    assert_passes_suite("roi_align", "roialign", tolerance=1e-3)
