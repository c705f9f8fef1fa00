import numpy as np
from onnx import TensorProto

from tests.fix.properties import Node, assert_holds, declines, integers, pick


def draw(rng):
    dtype, target = pick(rng, (np.int8, TensorProto.UINT8), (np.uint8, TensorProto.INT8))
    return Node("BitCast", [integers(rng, dtype, 4, 9)], {"to": target}, opset=26)


def test_the_top_bit_changes_its_meaning():
    assert_holds("bit_cast", draw, 4)


def test_floats_are_left_alone():
    assert declines(
        "bit_cast", Node("BitCast", [np.ones(2, "f")], {"to": TensorProto.INT32}, opset=26)
    )
