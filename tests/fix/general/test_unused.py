import numpy as np
import pytest

from tests.fix.remedies import assert_same, changed, floats, model_of, operators

X = {"x": floats(np.random.default_rng(0), 2, 4)}


@pytest.mark.parametrize(
    ("read", "kept"), [("a", ["a"]), ("mean", ["a", "mean"]), ("spread", ["a", "", "spread"])]
)
def test_optional_outputs_go_unless_they_are_read(read, kept):
    model = model_of(
        f"g (float[2,4] x) => (float[] y) {{ a, mean, spread = LayerNormalization(x, w) "
        f"y = Add(a, {read}) }}",
        w=np.ones(4, np.float32),
    )
    after = changed(model, ("unused", "a"))
    assert after.graph.node[0].output == kept
    assert_same(model, after, X)


def test_a_node_that_no_output_needs_goes_but_a_piece_of_a_split_stays():
    model = model_of(
        "g (float[2,4] x) => (float[] y) { dead = NonZero(x)  y, b = Split<num_outputs=2>(x) }"
    )
    assert changed(model, ("unused", "y")) is None
    after = changed(model, ("unused", "dead"))
    assert operators(after) == ["Split"]
    assert_same(model, after, X)
