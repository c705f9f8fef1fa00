import numpy as np
import pytest

from tests.fix.properties import (
    Node,
    Weight,
    applied,
    assert_holds,
    assert_passes_suite,
    declines,
    floats,
    maybe,
    on_ort,
    pick,
    sizes,
)


def draw(rng):
    shape, opset = sizes(rng, pick(rng, 2, 3), 2, 9), pick(rng, 17, 20)
    inverse, onesided = pick(rng, 0, 1), pick(rng, 0, 1)
    parts = 1 + inverse if onesided else pick(rng, 1, 2)
    axis = pick(rng, -2, int(rng.integers(len(shape))))
    x = floats(rng, *shape, parts)
    length = 2 * x.shape[axis] - pick(rng, 1, 2) if inverse and onesided else rng.integers(2, 13)
    inputs = [x, maybe(rng, Weight(np.array(length)))]
    attributes = {"inverse": inverse, "onesided": onesided}
    if opset == 20:
        inputs.append(Weight(np.array(axis)))
    else:
        attributes["axis"] = axis
    fixed = {(0, -1)}
    if inverse and onesided and inputs[1]:
        fixed.add((0, axis))
    return Node("DFT", inputs, attributes, opset=opset, fixed_axes=fixed)


def test_real_and_complex_signals_are_transformed_alike_either_way():
    assert_holds("dft", draw, 16)


def test_the_node_suite_passes():
    assert_passes_suite("dft", "dft")


def test_a_transform_whose_matrix_would_be_huge_is_left_alone():
    assert declines("dft", Node("DFT", [np.ones((1, 1 << 16, 1), "f")]))


@pytest.mark.parametrize(("bins", "length"), [(3, 4), (3, 5), (3, 8), (5, 4)])
def test_a_spectrum_of_free_size_is_padded_or_cut_as_numpy_does_it(bins, length):
    """ONNX Runtime differs where the two do not fit, so `fix` leaves a model that allows that."""
    x = floats(np.random.default_rng(0), 1, bins, 2)
    attributes = {"inverse": 1, "onesided": 1, "axis": 1}
    node = Node("DFT", [x, Weight(np.array(length))], attributes, opset=17, fixed_axes={(0, -1)})
    (y,) = on_ort(applied("dft", node.model(free=True)), node.feeds)
    np.testing.assert_allclose(y[..., 0], np.fft.irfft(x @ [1, 1j], length), atol=1e-5)
