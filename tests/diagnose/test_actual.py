"""`--actual`: rounding or a fault, the same as our build or not, and the caller's mistakes."""

import dataclasses
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import EngineInfo, Span
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.files import Stored
from bisect_trt.numerics.compare import Tolerance
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, parse, run_on_ort, swapping

RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.normal(size=shape).astype(np.float32)


def weighted(text, **weights):
    model = parse(text, 17)
    model.graph.initializer.extend(onnx.numpy_helper.from_array(v, n) for n, v in weights.items())
    return model


IMAGES = weighted(
    """g (float[n,3,h,w] x) => (float[n,3,h,w] y) {
        a = Conv<pads=[1,1,1,1]>(x, k, b)  act = Tanh(a)  y = Conv(act, l) }""",
    k=normal(5, 3, 3, 3) / 4,
    b=normal(5),
    l=normal(3, 5, 1, 1),
)
X = normal(4, 3, 6, 8)
HEADS = weighted(
    """g (float[4,8] a, float[4,8] b, int64[4,12] ids)
          => (float[4,8] p, float[4,8] q, float[4,12,8] rows, int64[4,12] labels) {
        m = MatMul(a, w)  p = Sub(m, b)  q = Sigmoid(p)
        rows = Gather(table, ids)  labels = ArgMax<axis=2, keepdims=0>(rows) }""",
    w=normal(8, 8),
    table=normal(50, 8),
)
FEEDS = {"a": normal(4, 8), "b": normal(4, 8), "ids": RANDOM.integers(1, 50, (4, 12))}


class Builder(TamperedEngine):
    """As TensorRT-RTX with no GPU."""

    info = EngineInfo("builder", cannot_run="there is no GPU")


def images(x):
    return run_on_ort(IMAGES, {"x": np.ascontiguousarray(x)})[0]


def heads(**feeds):
    return dict(zip(("p", "q", "rows", "labels"), run_on_ort(HEADS, FEEDS | feeds), strict=True))


def buffer(content, like):
    """Zeroed memory for a tensor, with these bytes at its start."""
    memory = content.tobytes()[: like.nbytes].ljust(like.nbytes, b"\0")
    return np.frombuffer(memory, like.dtype).reshape(like.shape)


def last(x):
    return x.transpose(0, 2, 3, 1)


def rounded(value, size=1e-5):
    return value * (1 + size * normal(*value.shape)) if value.dtype.kind == "f" else value


def check(outputs, engine=None, model=IMAGES, feeds=None, raw=False, **problem):
    outputs = outputs if isinstance(outputs, dict) else {"y": outputs}
    actual = {name: Stored(name, value, Path("out"), raw) for name, value in outputs.items()}
    feeds = feeds or ({"x": X} if model is IMAGES else FEEDS)
    return simulate(model, feeds, engine or TamperedEngine(), actual=actual, **problem)


Y, OUTPUTS = images(X), heads()
ON_IMAGES = {
    "x is fed channels-last": images(buffer(last(X), X)),
    "x is fed with the channels on axis 1 reversed": images(X[:, ::-1]),
    "channels-last, and x is fed with the channels": images(buffer(last(X)[..., ::-1], X)),
    "x is fed with its axes in the order 3, 2, 1, 0": images(buffer(X.T, X)),
    "x is fed as float16 where the engine takes float32": images(buffer(X.astype("f2"), X)),
    "x is fed as float64 where": images(buffer(X.astype("f8"), X)),
    "y is read channels-last": Y.reshape(last(Y).shape),
    "y is stored channels-last, but read in the model's order": buffer(last(Y), Y),
    "axis 1 reversed, and y is read with the channels": images(X[:, ::-1])[:, ::-1],
    "only the first row is computed, as the engine runs at n=1, h=6, w=8": buffer(Y[:1], Y),
    "only the first row is computed": Y[:1],
    "only the first row of x is fed": images(buffer(X[:1], X)),
    "the engine runs at n=3, h=6, w=8": buffer(Y[:3], Y),
    "the engine runs at n=4, h=3, w=4": buffer(images(buffer(X, X[..., :3, :4])), Y),
    "the engine runs at n=4, h=5, w=6": images(buffer(X, X[..., :5, :6])),
    "the engine runs at n=4, h=8, w=6": buffer(images(X.reshape(4, 3, 8, 6)), Y),
}
ON_HEADS = {
    "a and b are swapped": heads(a=FEEDS["b"], b=FEEDS["a"]),
    "p and q are swapped": OUTPUTS | {"p": OUTPUTS["q"], "q": OUTPUTS["p"]},
    "p gets the values of q": {"p": OUTPUTS["q"]},
    "ids is fed as int64 where the engine takes int32": heads(
        ids=buffer(FEEDS["ids"], np.empty((4, 12), "i4")).astype("i8")
    ),
    "labels is read as int32 where the engine gives int64": {
        "labels": buffer(OUTPUTS["labels"], np.empty((4, 12), "i4"))
    },
    "only the first row of p, q, rows and labels is written": {
        name: buffer(value[:1], value) for name, value in OUTPUTS.items()
    },
}


@pytest.mark.parametrize("words", [*ON_IMAGES, *ON_HEADS])
def test_the_mistake_that_gives_their_values_is_named_and_proven(words):
    model = IMAGES if words in ON_IMAGES else HEADS
    outputs = {"y": ON_IMAGES[words]} if model is IMAGES else ON_HEADS[words]
    findings = check({name: rounded(value) for name, value in outputs.items()}, model=model)
    assert [(f.kind, f.proven) for f in findings.findings] == [("caller", True)], findings.summary
    assert words in findings.summary and findings.verdict == "diverge"
    assert (findings.actual.state, findings.actual.same_as_our_build) == ("fault", False)


def test_half_precision_bytes_that_were_read_as_float32_are_recognised():
    assert (
        "y is read as float32 where the engine gives float16"
        in check(buffer(Y.astype("f2"), Y), Builder()).summary
    )


def test_a_stale_shape_of_the_profile_is_named_whatever_lies_behind_it():
    profile = {"x": Span(((1, 3, 4, 4), (4, 3, 4, 6), X.shape))}
    stale, memory = images(buffer(X, X[..., :4, :6])), normal(Y.size)
    memory[: stale.size] = stale.ravel()
    (finding,) = check(memory, profiles=(profile,)).findings
    assert finding.cause == "stale shape" and "runs at n=4" in finding.summary


def test_with_no_gpu_a_mistake_is_only_a_lead():
    (finding,) = check(images(X[:, ::-1]), Builder()).findings
    assert (finding.cause, finding.proven) == ("channel order", False)
    assert [item.holds for item in finding.evidence] == [True, False]


@pytest.mark.parametrize("values", [buffer(Y[:1], Y), buffer(last(Y), Y)])
def test_with_no_gpu_what_a_faulty_kernel_would_give_too_blames_nobody(values):
    findings = check(values, Builder())
    assert (findings.verdict, findings.findings) == ("inconclusive", ())
    assert "but an engine's fault can look the same" in findings.summary


def with_node_as(name, op_type):
    model = onnx.ModelProto.FromString(IMAGES.SerializeToString())
    next(node for node in model.graph.node if node.name == name).op_type = op_type
    return run_on_ort(model, {"x": X})[0]


FAULTS = {
    "None of the usual": with_node_as("act", "Softsign"),
    "None of the usual mistakes": rounded(images(X[:, ::-1]), 0.2),
    "None of the usual mistakes in": np.full_like(Y, np.nan),
    "Only the first row is right": np.concatenate([Y[:1], normal(3, 3, 6, 8)]),
    "Only the first 2 rows are right": np.concatenate([Y[:2], Y[2:] * np.nan]),
    "They are all zero": Y * 0,
    "inputs that are all zero": images(X * 0),
}


@pytest.mark.parametrize("engine", [TamperedEngine, Builder])
@pytest.mark.parametrize("words", FAULTS)
def test_a_fault_that_no_mistake_gives_blames_nobody_and_is_no_agreement(words, engine):
    findings = check(FAULTS[words], engine())
    assert (findings.verdict, findings.findings) == ("inconclusive", ())
    assert findings.actual.state == "fault" and words in findings.summary


def test_a_value_or_two_that_match_by_luck_name_no_mistake():
    model = weighted(
        "g (float[1,3,2,2] x) => (float[1,1,1,1] y) { y = Conv(x, k) }", k=X[:1, :, :2, :2]
    )
    x = X[1:2, :, :2, :2].copy()
    (near,) = run_on_ort(model, {"x": x[:, ::-1].copy()})
    assert not check(near * np.float32(1.0001), model=model, feeds={"x": x}).findings


def test_rows_that_an_overflow_zeroes_are_not_a_stale_shape():
    model = parse(
        """g (float[n,16] x) => (float[n,16] y) {
        s = Mul(x, x)  m = ReduceMean<axes=[1]>(s)  r = Sqrt(m)  y = Div(x, r) }""",
        17,
    )
    x = normal(3, 16) * np.float32([[1], [900], [900]])
    (y,) = run_on_ort(model, {"x": x})
    findings = check(buffer(y[:1], y), Builder(), model, {"x": x})
    assert not findings.findings and "range of FP16" in findings.summary


def test_one_tensor_in_two_outputs_is_no_swap():
    assert not check(OUTPUTS | {"p": OUTPUTS["q"]}, model=HEADS).findings


def test_an_engine_fault_that_looks_like_a_mistake_is_found_in_the_engine():
    model = parse("g (float[4,8] a, float[4,8] b) => (float[4,8] y) { y = Sub(a, b) }")

    def backwards(node, build):
        node.input[:] = node.input[::-1]

    feeds = {name: FEEDS[name] for name in "ab"}
    findings = check(feeds["b"] - feeds["a"], TamperedEngine(backwards), model, feeds)
    assert [f.kind for f in findings.findings] == ["operator"]
    assert findings.actual.same_as_our_build and "about your outputs too" in findings.actual.summary


@pytest.mark.parametrize(
    ("values", "words"), [(Y, "wrong where yours is not"), (Y[:, ::-1], "wrong in another way")]
)
def test_findings_about_a_build_that_is_not_theirs_say_so(values, words):
    findings = check(values, swapping("act", "Softsign"))
    assert [f.kind for f in findings.findings] == ["operator"] and words in findings.actual.summary


@pytest.mark.parametrize(
    ("values", "raw"),
    [
        (rounded(Y), False),
        (last(Y), False),
        (Y.reshape(4, -1).astype(">f8"), False),
        (buffer(Y, np.empty(2 * Y.nbytes, "u1")), True),
        (Y.astype("f8").ravel().view("u1"), True),
    ],
)
def test_right_values_agree_however_they_were_saved(values, raw):
    findings = check(values, raw=raw)
    assert (findings.verdict, findings.actual.state) == ("agree", "rounding")
    assert findings.actual.same_as_our_build


def test_with_no_gpu_rounding_is_told_and_is_no_agreement():
    findings = check(Y.astype("f2").ravel().view("u1"), Builder(), raw=True)
    assert (findings.verdict, findings.actual.state) == ("inconclusive", "rounding")
    assert findings.summary.startswith("Your outputs differ by rounding alone")
    assert findings.actual.same_as_our_build is None


@pytest.mark.parametrize(
    ("values", "flag"),
    [(rounded(Y, 2e-3), "--fp16"), (rounded(Y, 1e-2).astype(ml_dtypes.bfloat16), "--bf16")],
)
def test_the_rounding_of_a_precision_that_was_not_given_is_no_fault(values, flag):
    findings = check(values)
    assert (findings.verdict, findings.actual.state) == ("inconclusive", "unjudged")
    assert flag in findings.next_step


@pytest.mark.parametrize(
    ("values", "atol", "verdict"),
    [(Y[:, ::-1], 99, "agree"), (rounded(Y, 3e-5), 1e-5, "inconclusive")],
)
def test_the_users_tolerance_decides(values, atol, verdict):
    assert check(values, judge=Tolerance(atol)).verdict == verdict


def test_their_own_random_draws_are_no_fault():
    model = parse("g (float[4,8] a) => (float[4,8] y) { r = RandomNormalLike(a)  y = Add(a, r) }")
    findings = check(normal(4, 8), model=model, feeds={"a": FEEDS["a"]})
    assert (findings.verdict, findings.actual.state) == ("inconclusive", "unjudged")


def test_a_build_that_lacks_their_flags_proves_no_mistake():
    (finding,) = check(images(X[:, ::-1]), unhonoured=("--useDLACore",)).findings
    assert not finding.proven and "lacks --useDLACore" in finding.evidence[1].detail


def test_with_no_gpu_the_expected_outputs_of_every_sample_are_checked():
    right = Sample("first", {"x": X}, {"y": Y})
    wrong = dataclasses.replace(right, feeds={"x": -X})
    findings = simulate(IMAGES, {}, Builder(), samples=[right, wrong])
    assert [(f.kind, f.proven) for f in findings.findings] == [("export", True)]
    assert findings.summary == "The reference differs from the expected y."
    findings = simulate(IMAGES, {}, Builder(), samples=[right])
    assert findings.verdict == "inconclusive" and "the export is sound" in findings.notes[0]
