import numpy as np

from tests.fix.properties import (
    Node,
    Weight,
    applied,
    assert_holds,
    assert_passes_suite,
    integers,
    maybe,
    on_ort,
    pick,
    sizes,
)


def draw(rng):
    op_type = pick(rng, "ConvInteger", "MatMulInteger", "QLinearConv", "QLinearMatMul")
    a_type, b_type = pick(rng, (np.uint8, np.uint8), (np.int8, np.int8))
    if "Conv" in op_type:
        groups, depth = pick(rng, 1, 2), pick(rng, 2, 40)
        a, b = integers(rng, a_type, 2, groups * depth, 5, 5), integers(rng, b_type, 4, depth, 3, 3)
        attributes = {"group": groups, "pads": sizes(rng, 4, 0, 1), "strides": sizes(rng, 2, 1, 2)}
    else:
        depth, attributes = pick(rng, 5, 600), {}
        a, b = integers(rng, a_type, 2, 3, depth), integers(rng, b_type, depth, 4)
    each = pick(rng, (), (4,))
    a_zero, b_zero = (
        Weight(integers(rng, a_type)),
        Weight(integers(rng, b_type, *each * ("Conv" not in op_type))),
    )
    inputs = [a, Weight(b), maybe(rng, a_zero), maybe(rng, b_zero)]
    if op_type.startswith("QLinear"):
        a_scale, b_scale = (
            Weight(np.float32(rng.uniform(0.01, 0.02, shape))) for shape in ((), each)
        )
        b_zero = b_zero if "Conv" in op_type else Weight(integers(rng, b_type, *each))
        inputs = [
            a,
            a_scale,
            a_zero,
            Weight(b),
            b_scale,
            b_zero,
            Weight(np.float32(0.04 * depth)),
            a_zero,
        ]
        inputs += [Weight(np.int32(sizes(rng, 4, -9999, 9999)))] * ("Conv" in op_type)
    return Node(op_type, inputs, attributes, fixed_axes={(0, 1 if "Conv" in op_type else 2)})


def test_every_integer_is_the_same():
    assert_holds("integer_product", draw, 16)


def test_a_sum_beyond_what_a_float_holds_is_exact():
    a, b = np.full((1, 2001), 255, np.uint8), np.full((2001, 40), 101, np.int8)
    node = Node("MatMulInteger", [a, Weight(b)])
    (y,) = on_ort(applied("integer_product", node.model()), node.feeds)
    assert set(y.flat) == {2001 * 255 * 101}


def test_the_node_suite_passes():
    assert_passes_suite(
        "integer_product", "convinteger", "matmulinteger", "qlinearconv", "qlinearmatmul"
    )
