import math

import numpy as np

from tests.fix.properties import (
    MICROSOFT,
    Node,
    Weight,
    applied,
    assert_holds,
    floats,
    integers,
    maybe,
    pick,
)


def draw(rng):
    bits, size = pick(rng, 4, 4, 8, 2), pick(rng, 16, 32)
    depth, width = pick(rng, 32, 40, 96), pick(rng, 3, 8)
    blocks = math.ceil(depth / size)
    packed = integers(rng, np.uint8, width, blocks, size * bits // 8)
    zeros = [None, Weight(integers(rng, np.uint8, width, math.ceil(blocks * bits / 8)))]
    zeros += [Weight(floats(rng, width, blocks) + 8)] * (bits == 4)
    inputs = [floats(rng, 2, 3, depth), Weight(packed), Weight(floats(rng, width, blocks))]
    inputs += [pick(rng, *zeros), None, maybe(rng, Weight(floats(rng, width)))]
    attributes = {"K": depth, "N": width, "bits": bits, "block_size": size}
    return Node("MatMulNBits", inputs, attributes, fixed_axes={(0, -1)}, **MICROSOFT)


def test_every_width_and_form_of_zero_point_gives_the_same_product():
    assert_holds("matmul_n_bits", draw)


def test_large_weights_stay_packed_in_the_file():
    rng = np.random.default_rng(0)
    inputs = [
        floats(rng, 1, 512),
        Weight(integers(rng, np.uint8, 512, 4, 64)),
        Weight(floats(rng, 512, 4)),
    ]
    node = Node(
        "MatMulNBits", inputs, {"K": 512, "N": 512, "bits": 4, "block_size": 128}, **MICROSOFT
    )
    assert_holds("matmul_n_bits", lambda rng: node, 1)
    assert applied("matmul_n_bits", node.model()).ByteSize() < 1.1 * node.model().ByteSize()
