import numpy as np

from tests.fix.properties import (
    Node,
    Weight,
    assert_holds,
    assert_passes_suite,
    declines,
    draws,
    floats,
    pick,
    sizes,
)


def draw(rng):
    rank = pick(rng, 1, 2, 2, 3)
    image, kernel = np.array(sizes(rng, rank, 5, 8)), np.array(sizes(rng, rank, 1, 3))
    strides, dilations, pads = (
        sizes(rng, rank, 1, 3),
        sizes(rng, rank, 1, 2),
        sizes(rng, 2 * rank, 0, 2),
    )
    dilations = dilations if rank == 2 else [1] * rank
    blocks = (image + pads[:rank] + pads[rank:] - (kernel - 1) * dilations - 1) // strides + 1
    x = floats(rng, 2, 2 * kernel.prod(), blocks.prod())
    attributes = {"strides": strides, "dilations": dilations, "pads": pads}
    return Node(
        "Col2Im", [x, Weight(image), Weight(kernel)], attributes, fixed_axes={(0, 1), (0, 2)}
    )


def test_overlapping_blocks_add_up_alike():
    assert_holds("col2im", draw)


def test_the_image_shape_may_be_computed_but_not_the_block_shape():
    def given(position):
        def changed(rng):
            node = draw(rng)
            node.inputs[position] = node.inputs[position].value
            return node

        return changed

    assert_holds("col2im", given(1), 3)
    assert declines("col2im", *draws(given(2), 1))


def test_the_node_suite_passes():
    assert_passes_suite("col2im", "col2im")
