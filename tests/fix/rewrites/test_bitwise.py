import numpy as np

from tests.fix.properties import Node, Weight, assert_holds, assert_passes_suite, integers, pick


def draw(rng, types=(np.int32, np.int64, np.int8, np.uint8)):
    op_type, dtype = (
        pick(rng, "BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot"),
        pick(rng, *types),
    )
    a, b = integers(rng, dtype, 3, 8), integers(rng, dtype, *pick(rng, (8,), (2, 3, 1)))
    return Node(op_type, [a] if op_type == "BitwiseNot" else [a, pick(rng, b, Weight(b))])


def test_every_bit_is_right_over_the_whole_range():
    assert_holds("bitwise", draw, 16)
    assert_holds("bitwise", lambda rng: draw(rng, (np.int16, np.uint16, np.uint32)), 6)


def test_the_node_suite_passes():
    modules = ("bitwiseand", "bitwiseor", "bitwisexor", "bitwisenot")
    assert_passes_suite("bitwise", *modules, declined=("ui64",))
