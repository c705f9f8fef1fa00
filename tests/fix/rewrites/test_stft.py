import numpy as np

from tests.fix.properties import Node, Weight, assert_holds, assert_passes_suite, floats, pick


def draw(rng):
    parts, length = pick(rng, 1, 2), int(rng.integers(3, 13))
    window = pick(rng, None, floats(rng, length), Weight(floats(rng, length)))
    stated = Weight(np.array(length)) if window is None or pick(rng, 0, 1) else None
    inputs = [floats(rng, 2, 30, parts), Weight(np.array(rng.integers(1, 7))), window, stated]
    attributes = {"onesided": pick(rng, 0, 1) if parts == 1 else 0}
    return Node("STFT", inputs, attributes, fixed_axes={(0, -1), (2, 0)} if stated else {(0, -1)})


def test_frames_are_transformed_alike_with_and_without_a_window():
    assert_holds("stft", draw, 8)


def test_the_node_suite_passes():
    assert_passes_suite("stft", "stft")
