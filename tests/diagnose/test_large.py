"""What a large model is spared, shown on small ones."""

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator

import bisect_trt
from bisect_trt.engines.reference.interpreter import Interpreter
from bisect_trt.trial import expected
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, named, parse

CHAIN = (
    "g (float16[8,16] x) => (float16[8,16] y) <float16 big = {23552}> "  # The bits of 256.
    "{ a = Tanh(x)  b = Mul(a, big)  c = Add(b, b)  d = Mul(c, b)  e = Div(d, big)  y = Neg(e) }"
)
X = np.linspace(-3, 3, 128).reshape(8, 16).astype(np.float16)


class InHalf:
    """ONNX's evaluator, which holds every result in FP16. It can give NaN for one operator."""

    float32_bits = 14

    def __init__(self, broken=""):
        self.broken = broken

    def build(self, model):
        for node in model.graph.node:
            node.op_type = "Log" if node.op_type == self.broken else node.op_type
        return np.errstate(all="ignore")(lambda feeds: ReferenceEvaluator(model).run(None, feeds))


@pytest.fixture
def overflowing(tmp_path, monkeypatch):
    monkeypatch.setattr(expected, "_FEW_NODES", 3)
    monkeypatch.setattr("bisect_trt.thresholds.REPEAT_SECONDS", 0.0)
    model = parse(CHAIN)
    for node in model.graph.node:
        node.name = node.output[0]
    onnx.save(model, tmp_path / "model.onnx")
    return tmp_path / "model.onnx"


def test_an_overflow_that_the_reference_shows_is_proven_with_no_marked_build(overflowing):
    found = bisect_trt.run(overflowing, {"x": X}, candidate=InHalf())
    assert [(f.cause, f.proven) for f in found.findings] == [("overflow", True)]
    assert named(found) == [["d"]] and {build.outputs for build in found.experiments} == {1}


def test_such_an_overflow_does_not_take_the_blame_for_a_nan_above_it(overflowing):
    found = bisect_trt.run(overflowing, {"x": X}, candidate=InHalf(broken="Tanh"))
    assert ["a"] in named(found)


def test_a_replay_computes_only_what_its_values_reach(monkeypatch):
    body = "a = Abs(x)  b = Neg(a)  c = Exp(a)  d = Add(b, c)  y = Neg(d)"
    model, x = parse(f"g (float[2] x) => (float[2] y) {{ {body} }}"), np.zeros(2, np.float32)
    computed, run_node = [], Interpreter.run_node

    def counted(self, index, *arguments, **options):
        computed.append(self.graph.writes[index][0])
        return run_node(self, index, *arguments, **options)

    def replay(whole, session, record):
        trial = whole.trial({"x": x})
        trial.replay({"b": x})
        monkeypatch.setattr(Interpreter, "run_node", counted)
        assert trial.replay({"b": x + 2}).tensors["y"].tolist() == [-3, -3]

    simulate(model, {"x": x}, TamperedEngine(), afterwards=replay)
    assert computed[:2] == ["d", "y"]
