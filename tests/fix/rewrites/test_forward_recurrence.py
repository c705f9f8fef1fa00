import numpy as np

from tests.fix.properties import (
    Node,
    Weight,
    applied,
    assert_holds,
    declines,
    draws,
    floats,
    maybe,
    pick,
    sizes,
)


def draw(rng):
    op_type, gates = pick(rng, ("GRU", 3), ("GRU", 3), ("LSTM", 4), ("RNN", 1))
    direction, ways = pick(rng, ("reverse", 1), ("bidirectional", 2))
    steps, batch, features, hidden = sizes(rng, 4, 2, 4)
    shapes = [(gates * hidden, features), (gates * hidden, hidden), (2 * gates * hidden,)]
    inputs = [floats(rng, steps, batch, features), *(Weight(floats(rng, ways, *s)) for s in shapes)]
    inputs.append(maybe(rng, np.int32(sizes(rng, batch, 1, steps))))
    inputs.append(maybe(rng, floats(rng, ways, batch, hidden)))
    attributes = {"direction": direction, "hidden_size": hidden}
    outputs = pick(rng, (True,), (True, True), (False, True))
    if op_type == "GRU":
        attributes["linear_before_reset"] = pick(rng, 0, 1)
        attributes.update(
            pick(rng, {}, {"activations": ["Sigmoid", "Relu", "Sigmoid", "Tanh"][: 2 * ways]})
        )
    elif op_type == "LSTM":
        inputs += [
            floats(rng, ways, batch, hidden),
            maybe(rng, Weight(floats(rng, ways, 3 * hidden))),
        ]
        outputs = (True, True, True)
    return Node(
        op_type, inputs, attributes, outputs, fixed_axes={(0, 2), (5, 0), (5, 2), (6, 0), (6, 2)}
    )


def test_sequences_of_unequal_length_give_the_same_states():
    assert_holds("forward_recurrence", draw)


def test_no_backward_pass_is_left():
    for node in draws(draw, 4):
        nodes = applied("forward_recurrence", node.model()).graph.node
        assert "direction" not in {attribute.name for each in nodes for attribute in each.attribute}


def test_a_forward_layer_is_left_alone():
    assert declines("forward_recurrence", draws(draw, 1)[0].changed(direction="forward"))
