import numpy as np
import pytest
from onnx import helper

from bisect_trt.numerics.suppression import suppression_of
from tests.diagnose.scripted import _on_ort

ONE_ROUNDING = 2.0**-11
NAMES = ["boxes", "scores", "most", "overlap", "least"]


def case(seed, most=200):
    rng = np.random.default_rng(seed)
    centred = seed % 2
    node = helper.make_node("NonMaxSuppression", NAMES, ["kept"], center_point_box=centred)
    starts, sizes = rng.uniform(0, 60, (2, 80, 2)), rng.uniform(10, 40, (2, 80, 2))
    boxes = np.concatenate([starts, sizes if centred else starts + sizes], -1)
    values = [boxes, rng.uniform(0, 1, (2, 3, 80)), [0.4], [0.3]]
    operands = [np.float32(value) for value in values]
    operands.insert(2, np.array([most]))
    runs = {name: [value] for name, value in zip(NAMES, operands, strict=True)}
    return node, operands, suppression_of(node, runs, ONE_ROUNDING)


def kept(node, operands):
    return _on_ort(node, 17, *operands)[0]


@pytest.mark.parametrize("most", [0, 5, 200])
@pytest.mark.parametrize("seed", range(8))
def test_whatever_rounded_operands_give_is_allowed(seed, most):
    node, operands, suppression = case(seed, most)
    rng = np.random.default_rng(seed)
    for _ in range(5):
        moved = [
            np.float32(each * (1 + 2 * ONE_ROUNDING * rng.uniform(-1, 1, each.shape)))
            for each in operands[:2]
        ]
        assert suppression.allows(kept(node, [*moved, *operands[2:]]))


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("position, value", [(2, 3), (3, 0.2), (3, 0.6), (4, 0.1), (4, 0.5)])
def test_another_limit_or_threshold_is_not_allowed(seed, position, value):
    node, operands, suppression = case(seed)
    operands[position] = np.full_like(operands[position], value)
    assert not suppression.allows(kept(node, operands))


def test_a_lost_box_or_one_that_does_not_exist_is_not_allowed():
    node, operands, suppression = case(0)
    right = kept(node, operands)
    assert not suppression.allows(right[1:])
    assert not suppression.allows(np.concatenate([right, [[0, 0, 80]]]))
