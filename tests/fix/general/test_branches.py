import numpy as np
import pytest

from tests.fix.remedies import SEEDS, assert_same, changed, floats, model_of, operators

SAFE = ["Softmax(x)", "MatMul(x, w)", "Log(x)", "Div(x, x)", "Gather<axis=1>(x, order)"]


def choice(first, second="Neg(x)", condition="flag"):
    return model_of(
        f"""g (float[n,3] x, bool flag, int64[3] i) => (float[] y, float[] z) {{
            rows = Shape<end=1>(x)  columns = Shape<start=1>(x)
            few = Less(rows, two)  narrow = Less(columns, two)
            y, z = If({condition}) <
                then_branch = t () => (float[] a, float[] b) {{ a = {first}  b = Abs(a) }},
                else_branch = e () => (float[] c, float[] d) {{ c = {second}  d = Exp(c) }}> }}""",
        w=np.eye(3, dtype=np.float32)[::-1],
        order=np.array([2, 0, 1]),
        two=np.array([2]),
    )


@pytest.mark.parametrize("seed", SEEDS)
def test_safe_branches_are_flattened_for_either_flag_and_any_batch(seed):
    rng = np.random.default_rng(seed)
    model = choice(*rng.choice(SAFE, 2))
    after = changed(model, ("both branches", "y"))
    assert "If" not in operators(after)
    for flag in (True, False):
        feeds = {"x": floats(rng, rng.integers(1, 5), 3), "i": np.arange(3)}
        assert_same(model, after, {**feeds, "flag": np.array(flag)})


@pytest.mark.parametrize(
    "model",
    [
        choice("Gather<axis=1>(x, i)"),
        choice("RandomNormalLike(x)"),
        choice("Concat<axis=0>(x, x)"),
        choice("acme.Swirl(x)"),
        choice("Abs(x)", condition="few"),
    ],
    ids=["an index", "random", "another shape", "a plugin", "a condition on shapes"],
)
def test_a_branch_that_its_condition_may_guard_stays_a_branch(model):
    assert changed(model, ("both branches", "y")) is None


def test_a_branch_is_taken_for_good_only_if_no_input_can_change_that():
    model = choice("Softmax(x)", condition="narrow")
    after = changed(model, ("taken branch", "y"))
    assert not {"If", "Softmax"} & set(operators(after))
    feeds = {"x": np.ones((1, 3), np.float32), "flag": np.array(True), "i": np.arange(3)}
    assert_same(model, after, feeds)
    assert changed(choice("Softmax(x)", condition="few"), ("taken branch", "y")) is None
