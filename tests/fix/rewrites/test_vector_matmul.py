import numpy as np

from tests.fix.properties import Node, assert_holds, declines, floats, pick, sizes


def draw(rng):
    return Node(
        "MatMul", [floats(rng, 4), floats(rng, *sizes(rng, pick(rng, 1, 2)), 4, pick(rng, 1, 3))]
    )


def test_the_product_has_the_same_shape_and_values():
    assert_holds("vector_matmul", draw, 4)


def test_a_product_of_matrices_is_left_alone():
    assert declines("vector_matmul", Node("MatMul", [np.eye(2, dtype="f")] * 2))
