import numpy as np

from tests.fix.properties import Node, assert_holds, declines, floats, pick, sizes


def draw(rng):
    side = pick(rng, 1, 2, 3, 4)
    x = floats(rng, *sizes(rng, pick(rng, 0, 1, 2), 2, 4), side, side) + 2 * np.eye(side, dtype="f")
    return Node("Det", [x], fixed_axes={(0, -1), (0, -2)})


def test_small_matrices_have_the_same_determinant():
    assert_holds("determinant", draw, 8)


def test_a_larger_matrix_is_left_alone():
    assert declines("determinant", Node("Det", [np.eye(5, dtype="f")]))
