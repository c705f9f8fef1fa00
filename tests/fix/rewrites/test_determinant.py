import numpy as np

from tests.fix.properties import Node, applied, assert_holds, declines, floats, on_ort, pick, sizes


def draw(rng):
    side = pick(rng, 1, 2, 3, 4, 8)
    x = floats(rng, *sizes(rng, pick(rng, 0, 1, 2), 2, 4), side, side)
    return Node("Det", [x], fixed_axes={(0, -1), (0, -2)})


def test_small_matrices_have_the_same_determinant():
    assert_holds("determinant", draw, 8)


def test_a_larger_matrix_is_left_alone():
    assert declines("determinant", Node("Det", [np.eye(9, dtype="f")]))


def test_volumes_far_from_the_origin_swapped_rows_and_flat_shapes_are_exact():
    cube = np.hstack([np.ones((4, 1)), 2 * np.eye(4, 3, -1) + 4096])
    x = np.float32([cube, cube[[1, 0, 2, 3]], cube[[0, 1, 1, 3]], np.eye(4)[::-1], 0 * cube])
    node = Node("Det", [x])
    assert on_ort(applied("determinant", node.model()), node.feeds)[0].tolist() == [8, -8, 0, 1, 0]
