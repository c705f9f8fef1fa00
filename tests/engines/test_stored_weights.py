"""A large weight is read part by part, and gives what the whole of it would."""

import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import BuildConfig, Experiment
from bisect_trt.engines.reference import slices, stored
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import WeightFile
from bisect_trt.numerics.evaluation import Question
from tests.support import parse

TERMS, COLUMNS = 200, 300  # Three slices, of which the last is short.
KERNELS = Kernels()


@pytest.fixture(autouse=True)
def small_weights_count_as_large(monkeypatch):
    monkeypatch.setattr(stored, "_FEWEST_ELEMENTS", 1 << 12)


def normal(*shape, dtype=np.float32, seed=0):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def evaluate(folder, body, x, weights, question=Question(), precision="", remembered=None):  # noqa: B008
    """With no folder the weights are inline, and so are read whole."""
    model = parse(f"g ({x.dtype.name.removesuffix('32')}[] x) => (y) {{ {body} }}")
    for name, value in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
        if folder:
            WeightFile(folder / "weights.bin").take(model.graph.initializer[-1], folder)
    graph = Graph(model, folder)
    everything, config = frozenset(range(len(graph.nodes))), BuildConfig(precision=precision)
    experiment = Experiment(everything, ("y",), {"x": x}, config=config)
    return Interpreter(graph, KERNELS, 10, remembered)(experiment, question)


@pytest.mark.parametrize("question", [Question(), Question(narrow=True, half_sums=True)])
@pytest.mark.parametrize(("dtype", "precision"), [("f4", ""), ("f4", "fp16"), ("f2", "")])
@pytest.mark.parametrize(
    ("body", "rows", "bias"),
    [
        ("y = MatMul(x, w)", (2, 3), ()),
        ("y = MatMul(x, w)", (), ()),
        ("y = MatMul(x, w)", (0,), ()),
        ("y = MatMul(x, w)", (400,), ()),
        ("y = Gemm<alpha=0.5, beta=2.0>(x, w, b)", (5,), (COLUMNS,)),
        ("y = Gemm<transB=1>(x, t, b)", (5,), (1, COLUMNS)),
        ("y = Gemm(x, w, b)", (5,), (5, 1)),
    ],
)
def test_a_product_is_that_of_the_whole(tmp_path, body, rows, bias, dtype, precision, question):
    w = normal(TERMS, COLUMNS, dtype=dtype)
    weights = {"w": w, "t": w.T.copy(), "b": normal(*bias, dtype=dtype)}
    x = normal(*rows, TERMS, dtype=dtype, seed=1)
    ours, whole = (evaluate(f, body, x, weights, question, precision) for f in (tmp_path, None))
    one_rounding = 1e-3 if question.narrow else 1e-5
    np.testing.assert_allclose(ours.tensors["y"], whole.tensors["y"], one_rounding, 1e-4)


@pytest.mark.parametrize(("dtype", "precision"), [("f4", ""), ("f4", "bf16"), ("f2", "")])
def test_the_envelope_is_that_of_the_whole(tmp_path, dtype, precision):
    x, weights = normal(32, TERMS, dtype=dtype, seed=1), {"w": normal(TERMS, COLUMNS, dtype=dtype)}
    ours, whole = (
        evaluate(folder, "y = MatMul(x, w)", x, weights, Question(3), precision).envelopes["y"]
        for folder in (tmp_path, None)
    )
    assert not ours.unstable and ours.bulk == pytest.approx(whole.bulk, rel=0.03)


def test_a_gather_reads_only_its_rows_and_still_refuses_a_bad_index(tmp_path, monkeypatch):
    table, ids, sizes = normal(TERMS, COLUMNS, dtype="f2"), np.array([[7, -1], [7, 0]]), []
    monkeypatch.setattr(stored, "to_float32", lambda a: sizes.append(len(a)) or a.astype("f"))
    found = evaluate(tmp_path, "y = Gather(w, x)", ids, {"w": table}, Question(2))
    assert np.array_equal(found.tensors["y"], table[ids]) and set(sizes) == {3}
    (gap,) = evaluate(tmp_path, "y = Gather(w, x)", ids + TERMS, {"w": table}).gaps.values()
    assert gap.invalid


def test_a_product_of_the_wrong_size_is_invalid(tmp_path):
    found = evaluate(tmp_path, "y = MatMul(x, w)", normal(2, 7), {"w": normal(TERMS, COLUMNS)})
    assert [gap.invalid for gap in found.gaps.values()] == [True]


def test_every_fp16_value_is_widened_exactly(monkeypatch):
    monkeypatch.setattr(stored, "_WIDENED_AT_ONCE", 10_000)
    every = np.arange(1 << 16, dtype=np.uint16).view(np.float16).reshape(256, 256).T
    np.testing.assert_array_equal(stored.to_float32(every), every.astype(np.float32))


def test_a_product_is_remembered_by_all_that_went_into_it_and_within_its_room():
    remembered, computed = slices.Remembered(), []
    remembered.room = 4 * 400
    weight, x = stored.LazyWeight(normal(2, 2), "file"), normal(2)
    plain, scaled = (onnx.helper.make_node("Gemm", [], [], alpha=each) for each in (1.0, 2.0))

    def compute(values):
        computed.append(values)
        return np.zeros(100, np.float32)

    def is_computed(node, *values, perturbed=False):
        computed.clear()
        remembered.result(node, values, compute, perturbed=perturbed)
        return bool(computed)

    different = [
        (plain, x, weight),
        (scaled, x, weight),
        (plain, x, stored.apply(np.round, weight, 2)),
        (plain, x, stored.LazyWeight(weight.array, "another file")),
    ]
    assert all(is_computed(*each) for each in different)
    assert is_computed(plain, -x, weight, perturbed=True)
    assert not any(is_computed(*each) for each in different)
    assert is_computed(plain, -x, weight) and is_computed(*different[0])
