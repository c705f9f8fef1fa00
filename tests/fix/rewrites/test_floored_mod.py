import numpy as np

from tests.fix.properties import Node, assert_holds, assert_passes_suite, floats, pick


def draw(rng):
    dtype = pick(rng, np.float32, np.float16)
    a, b = floats(rng, 4, 12, dtype=dtype) * 5, floats(rng, 12, dtype=dtype)
    b[:3] = np.inf, -np.inf, 0
    return Node("Mod", [a, b], opset=28)


def test_the_remainder_has_the_sign_of_the_divisor():
    assert_holds("floored_mod", draw, 4)


def test_the_node_suite_passes():
    assert_passes_suite(
        "floored_mod",
        "mod",
        declined=("int", "float64", "mixed_sign", "broadcast", "fmod_1", "bfloat"),
    )
