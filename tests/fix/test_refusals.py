"""Remedies that need each other, and what may be written where nothing can be run."""

import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import BuildConfig
from bisect_trt.fix.general import GENERAL, General
from tests.fix.engines import fixed, refusing
from tests.fix.remedies import assert_same, floats, model_of, operators

X = {"x": floats(np.random.default_rng(0), 4, 3)}
LOSS = """g (float[4,3] x) => (float y) <int64[4] t = {0,2,1,1}> {
    a = Mish(x)  y = SoftmaxCrossEntropyLoss(a, t) }"""


@pytest.fixture
def path(tmp_path):
    return tmp_path / "fixed.onnx"


@pytest.mark.parametrize("named", [True, False], ids=["by the parser", "by the builder"])
def test_what_a_remedy_leaves_gets_a_remedy_of_its_own(path, named):
    refused = ("Mish", "SoftmaxCrossEntropyLoss", "NegativeLogLikelihoodLoss", "LogSoftmax")
    fix = fixed(path, model_of(LOSS), X, refusing(*refused, named=named))
    assert fix.status == "fixed" and len(fix.changes) == 4
    assert not set(refused) & set(operators(onnx.load(path)))
    assert_same(model_of(LOSS), onnx.load(path), X)


def test_one_remedy_treats_every_copy_of_what_another_left(path):
    steps = "  ".join(f"t{i + 1} = HardSwish(t{i})" for i in range(6))
    model = model_of(f"g (float[4,3] t0) => (float[4,3] t6) {{ {steps} }}")
    fix = fixed(path, model, {"t0": X["x"]}, refusing("HardSwish", "HardSigmoid"))
    assert fix.status == "fixed" and len(fix.changes) == 2


def test_a_dead_end_is_left_for_the_next_remedy(path, monkeypatch):
    def negation(rewrite):
        def apply(graph, editor, names):
            return editor.replace({"y"} & set(names), rewrite)

        return General("negate {} otherwise", apply)

    def by_sub(site):
        return site.op("Identity", site.op("Sub", site.number(0), "x"))

    def by_mul(site):
        return site.op("Mul", "x", site.op("CastLike", site.integers(-1), "x"))

    monkeypatch.setitem(GENERAL, "unused", negation(by_sub))
    monkeypatch.setitem(GENERAL, "fold", negation(by_mul))
    model = model_of("g (float[4,3] x) => (float[4,3] y) { y = Neg(x) }")
    fix = fixed(path, model, X, refusing("Neg", "Sub", "CastLike"))
    assert [attempt.result for attempt in fix.attempts] == ["parse error", "works"]
    assert operators(onnx.load(path)) == ["Constant", "Cast", "Identity", "Mul"]


def test_a_node_with_no_remedy_ends_the_search_at_once(path):
    model = model_of("g (float[3,3] x) => (float[3,3] y) { a = Mish(x)  b = Selu(a)  y = Erf(b) }")
    engine = refusing("Mish", "Selu", "Erf")
    fix = fixed(path, model, {"x": X["x"][:3]}, engine)
    assert fix.status == "not fixed" and len(fix.attempts) == 1
    assert fix.summary.startswith("The only remedy that was tried does not work")


@pytest.mark.parametrize("gpu", [True, False])
def test_a_change_that_is_slightly_off_on_the_reference_is_never_written(path, monkeypatch, gpu):
    def nearly(graph, editor, names):
        return editor.replace(names, lambda s: s.op("Mul", s.inputs[0], s.number(-1.0005)))

    monkeypatch.setitem(GENERAL, "fold", General("nearly {}", nearly))
    engine = refusing("Neg", gpu=gpu)
    engine.info = type(engine.info)("tampered", cannot_run=engine.info.cannot_run)  # Ten bits.
    model = model_of("g (float[4,3] x) => (float[4,3] y) { y = Neg(x) }")
    fix = fixed(path, model, X, engine, allow_unverified=True)
    assert not fix.path and fix.attempts[0].result == "y: not the original's on the reference"


def test_with_no_gpu_a_model_is_written_only_if_allowed_and_says_what_is_unknown(path):
    engine = refusing("Mish", gpu=False)
    withheld = fixed(path, model_of(LOSS), X, engine)
    assert not withheld.path and "--allow-unverified" in withheld.next_step
    fix = fixed(path, model_of(LOSS), X, engine, allow_unverified=True)
    assert (fix.status, fix.after, fix.latency_after) == ("unverified", (), None)
    assert "whether its results are right" in fix.unchecked and len(fix.covers) == 3
    assert_same(model_of(LOSS), onnx.load(path), X)


def test_with_no_gpu_fp16_keeps_an_overflow_in_fp32(path):
    model = model_of(
        """g (float[4,3] x) => (float[4,3] y) { square = Mul(x, x)  mean = ReduceMean(square)
            root = Sqrt(mean)  y = Div(x, root) }"""
    )
    feeds, config = {"x": 900 * X["x"]}, BuildConfig("fp16")
    fix = fixed(path, model, feeds, refusing(gpu=False), allow_unverified=True, config=config)
    assert fix.path and fix.float32_nodes == ("square", "mean", "root")
    assert fix.changes[-1] == "convert the rest to FP16"


@pytest.mark.builder
def test_the_command_gets_a_quantised_model_past_the_real_parser(command, tmp_path):
    model = model_of(
        """g (float[4,3] x) => (float[4,2] y) <int8[3,2] w = {1,-2,3,4,5,-6}> {
            q, scale, zero = DynamicQuantizeLinear(x)  sums = MatMulInteger(q, w, zero)
            wide = Cast<to=1>(sums)  y = Mul(wide, scale) }"""
    )
    onnx.save(model, tmp_path / "m.onnx")
    flags = ("-o", "f.onnx", "--allow-unverified", "--workers", 1)
    result = command("fix", "m.onnx", *flags, CUDA_VISIBLE_DEVICES="")
    assert result.status == 0 and "UNVERIFIED" in result.out and "never run" in result.text
    assert result.json["fix"]["summary"].startswith("This model is quantised dynamically")
    assert "can try" not in result.text and "no longer run in integers" in result.text
    assert_same(model, onnx.load(tmp_path / "f.onnx"), X)
