import dataclasses

import numpy as np

from tests.fix.properties import (
    Node,
    Weight,
    assert_holds,
    assert_passes_suite,
    declines,
    draws,
    floats,
    maybe,
    pick,
    sizes,
)


def draw(rng):
    groups, offset_groups = pick(rng, 1, 2), pick(rng, 1, 2, 4)
    image, kernel = np.array(sizes(rng, 2, 5, 8)), np.array(sizes(rng, 2, 1, 3))
    strides, dilations, pads = sizes(rng, 2, 1, 2), sizes(rng, 2, 1, 2), sizes(rng, 4, 0, 2)
    out = (image + pads[:2] + pads[2:] - (kernel - 1) * dilations - 1) // strides + 1
    taps = offset_groups * kernel.prod()
    inputs = [floats(rng, 2, 4, *image), Weight(floats(rng, 6, 4 // groups, *kernel))]
    inputs += [2 * floats(rng, 2, 2 * taps, *out), maybe(rng, Weight(floats(rng, 6)))]
    inputs.append(maybe(rng, floats(rng, 2, taps, *out)))
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    attributes.update(group=groups, offset_group=offset_groups)
    return Node("DeformConv", inputs, attributes, fixed_axes={(0, 1), (2, 1), (4, 1)})


def test_points_inside_and_outside_the_image_are_convolved_alike():
    assert_holds("deform_conv", draw, 8)


def test_the_node_suite_passes():
    assert_passes_suite("deform_conv", "deformconv")


def test_a_plugin_of_the_same_name_is_left_alone():
    assert declines("deform_conv", dataclasses.replace(*draws(draw, 1), domain="acme"))
