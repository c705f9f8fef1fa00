import numpy as np

from tests.fix.properties import Node, Weight, assert_holds, assert_passes_suite, integers, pick


def draw(rng):
    dtype = pick(rng, np.int32, np.int64, np.int8, np.uint8)
    by = rng.integers(-2, np.iinfo(dtype).bits + 3, 40).astype(dtype)
    inputs = [integers(rng, dtype, 3, 40), pick(rng, by, Weight(by))]
    return Node("BitShift", inputs, {"direction": pick(rng, "LEFT", "RIGHT")}, opset=28)


def test_any_shift_is_right_over_the_whole_range():
    assert_holds("bit_shift", draw)


def test_the_node_suite_passes():
    assert_passes_suite("bit_shift", "bitshift", declined=("uint64",))
