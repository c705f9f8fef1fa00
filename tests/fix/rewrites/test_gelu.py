import numpy as np

from tests.fix.properties import MICROSOFT, Node, Weight, assert_holds, declines, floats, pick


def draw(rng):
    op_type = pick(rng, "BiasGelu", "FastGelu", "Gelu", "QuickGelu")
    inputs = [3 * floats(rng, 2, 3, 8)]
    if op_type == "BiasGelu" or (op_type == "FastGelu" and pick(rng, 0, 1)):
        inputs.append(Weight(floats(rng, 8)))
    attributes = pick(rng, {}, {"alpha": 1.0}) if op_type == "QuickGelu" else {}
    return Node(op_type, inputs, attributes, fixed_axes={(0, -1)}, **MICROSOFT)


def test_each_form_gives_the_same_values():
    assert_holds("gelu", draw)


def test_the_standard_operator_of_the_same_name_is_left_alone():
    assert declines("gelu", Node("Gelu", [np.ones(2, "f")], {"approximate": "tanh"}, opset=20))
