import numpy as np
import pytest

from tests.fix.equivalence import assert_equivalent, op_types
from tests.fix.properties import Node, Weight, assert_holds, floats, pick, sizes


@pytest.mark.parametrize("shape", ["n,3", "n,3,4,5"])
def test_it_becomes_primitives(shape):
    text = f"""g (float[{shape}] x, float[3] s, float[3] b, float[3] m, float[3] v)
        => (float[] y) {{ y = BatchNormalization(x, s, b, m, v) }}"""
    changed = assert_equivalent("batch_norm", text, v=np.array([0.5, 1, 4], np.float32))
    assert "BatchNormalization" not in op_types(changed)


def draw(rng):
    inputs = [floats(rng, 4, 3, *sizes(rng, pick(rng, 1, 2)))]
    inputs += [Weight(abs(floats(rng, 3))) for _ in range(4)]
    attributes = {"training_mode": 1, **pick(rng, {}, {"momentum": 0.5, "epsilon": 0.1})}
    return Node("BatchNormalization", inputs, attributes, (True,) * 3, fixed_axes={(0, 1)})


def test_in_training_mode_the_running_statistics_move_alike():
    assert_holds("batch_norm", draw, 4)
