"""The noise envelope, judged against an engine that really rounds."""

import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import EngineInfo, Experiment
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.engines.reference.kernels import Kernels
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Question
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, named, parse, swapping


class HalfInputEngine(TamperedEngine):
    """Rounds what its matrix product reads to 10 bits, as tensor cores do."""

    info = EngineInfo("rounding", float32_bits=10)

    def run(self, feeds, experiment):
        return super().run(
            {n: v.astype(np.float16).astype(v.dtype) for n, v in feeds.items()}, experiment
        )


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "decision",
    [
        "y = ArgMax<axis=1>(p)",
        "top, y = TopK(p, five)",
        "y = Greater(p, zero)",
        "r = Relu(p)  y = Greater(r, zero)",
        "y = Floor(p)",
        "y = Cast<to=7>(p)",
        "y = QuantizeLinear(p, step)",
        "m = Less(p, zero)  y = Where(m, x, p)",
    ],
)
def test_decisions_that_rounding_turns_are_excused(decision, seed):
    rows = 1000 if "TopK" in decision else 3000  # Enough for rounding to turn a few.
    model = parse(
        f"g (float[{rows},32] x, float[32,32] w) => (y) "
        "<int64[1] five = {5}, float zero = {0}, float step = {0.1}>"
        f"{{ p = MatMul(x, w)  {decision} }}"
    )
    rng = np.random.default_rng(seed)
    feeds = {
        n: rng.standard_normal(s).astype(np.float32)
        for n, s in (("x", (rows, 32)), ("w", (32, 32)))
    }
    assert simulate(model, feeds, HalfInputEngine()).verdict == "agree"


def test_a_comparison_of_identical_inputs_gets_no_excuse():
    model = parse(
        "g (float[3] x) => (bool[3] y) <float limit = {0.3}> { a = Identity(x) "
        "y = Greater(a, limit) }"
    )
    feeds = {"x": np.array([0.1, 0.3, 0.5], np.float32)}
    assert named(simulate(model, feeds, swapping("y", "GreaterOrEqual"))) == [["y"]]


def test_the_reference_computes_a_half_model_in_float32():
    model = parse("g (float16[1] x) => (float16[1] y) { square = Mul(x, x)  y = Sqrt(square) }")
    onnx.checker.check_model(model)
    findings = simulate(model, {"x": np.array([300], np.float16)}, swapping("square", "Mul"))
    said = " ".join((*findings.warnings, findings.summary))
    assert "square reaches 9e+04; FP16 ends at 65504" in said


def test_a_random_node_draws_the_same_in_every_pass(tmp_path):
    graph = Graph(parse("g (float[n] x) => (float[n] y) { y = RandomNormalLike(x) }"), tmp_path)
    reference = Interpreter(graph, Kernels(), 14)

    def draw(size):
        experiment = Experiment(frozenset({0}), ("y",), {"x": np.zeros(size, np.float32)})
        return reference(experiment, Question()).tensors["y"].tolist()

    assert draw(8) == draw(8) and len(draw(3)) == 3
