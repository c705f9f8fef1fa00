"""With the framework's inner values, the first wrong part of an export is named."""

import numpy as np
import onnx
import pytest

import bisect_trt
from bisect_trt.inputs.bind import Sample
from tests.diagnose.scripted import model_of, normal, states
from tests.simulation.harness import simulate
from tests.support import TamperedEngine

X = normal(4, 8)
W = [normal(8, 8, seed=n) / 3 for n in range(3)]


def exported(scoped=True):
    """As TorchScript names it, with the norm folded into `fc` and `act` called twice."""
    model = model_of(
        """g (float[n, 8] x) => (float[n, 8] y) { a = MatMul(x, w0)  b = Relu(a)
            c = MatMul(b, w1)  d = Relu(c)  e = Add(b, d)  f = MatMul(e, w2)  y = Tanh(f) }""",
        w0=2 * W[0],
        w1=W[1],
        w2=W[2],
    )
    scopes = ["fc", "act", "block/fc", "act_1", "block", "head", ""]
    for node, scope in zip(model.graph.node, scopes, strict=True):
        node.name = f"/{scope}/{node.op_type}" if scoped else node.name
    return model


def recorded(x=X, **spoil):
    """What `record` would give. `spoil` maps a step to a function of its result."""
    values = {"input:x": x}

    def step(name, key, value):
        values[key] = value = spoil.get(name, lambda same: same)(value).astype(np.float32)
        return value

    raw = step("fc", "module:fc", x @ W[0])
    b = step("act", "module:act", np.maximum(step("norm", "module:norm", 2 * raw), 0))
    c = step("inner", "module:block.fc", step("drop", "module:drop", b) @ W[1])
    e = step("block", "module:block[0]", b + step("again", "module:act#2", np.maximum(c, 0)))
    values["module:block[1]"] = np.float32(7.5) * x[:, :3]  # The export has no use for it.
    step("end", "output:0", np.tanh(step("head", "module:head", e @ W[2])))
    return values


def run(model, recording):
    """In this process, which spares each test the start of two workers."""
    inner = {key: value for key, value in recording.items() if key.startswith("module:")}
    sample = Sample("s", {"x": recording["input:x"]}, {"y": recording["output:0"]}, inner=inner)
    return simulate(model, {}, TamperedEngine(), samples=[sample])


def outputs_of(finding):
    return [node.outputs[0].name for node in finding.nodes]


@pytest.mark.parametrize("scoped", [True, False])
def test_a_healthy_export_agrees_and_values_with_no_tensor_are_counted(scoped):
    found = run(exported(scoped), recorded())
    assert (found.verdict, states(found)["inner"]) == ("agree", "passed")
    (note,) = found.notes
    assert "2 others match no tensor" in note and note.endswith("fc and block[1].")


@pytest.mark.parametrize("scoped", [True, False])
@pytest.mark.parametrize(
    ("step", "tensor", "value"),
    [
        ("norm", "a", "the result of norm"),
        ("inner", "c", "the result of block.fc"),
        ("again", "d", "the result of call 2 of act"),
        ("block", "e", "item 0 of the result of block"),
        ("head", "f", "the result of head"),
        ("end", "y", "at y"),
    ],
)
def test_the_first_wrong_module_is_named_and_proven(step, tensor, value, scoped):
    found = run(exported(scoped), recorded(**{step: lambda v: 1.3 * v + 0.1}))
    (finding,) = found.findings
    assert (finding.kind, finding.proven, outputs_of(finding)[-1]) == ("export", True, tensor)
    assert value in finding.summary and len(finding.nodes) <= (1 if scoped else 2)


def test_a_step_that_the_export_lacks_blames_no_node():
    model = exported()
    (finding,) = run(model, recorded(drop=lambda v: 2 * v * (normal(4, 8, seed=9) > 0))).findings
    assert not finding.nodes and "lacks the step from b to the result of drop" in finding.summary


def test_of_two_mistakes_the_first_is_named():
    (finding,) = run(exported(), recorded(inner=np.negative, head=np.negative)).findings
    assert (outputs_of(finding), finding.proven) == (["c"], True)


def test_a_value_known_only_by_its_path_proves_nothing():
    (finding,) = run(exported(), recorded(head=np.negative, end=lambda v: v / 2)).findings
    assert (outputs_of(finding), finding.proven) == (["f"], False)


@pytest.mark.parametrize("with_output", [True, False])
def test_tensors_may_be_given_by_their_own_names(command, tmp_path, with_output):
    values = recorded(inner=lambda v: v + 0.2)
    given = {"b": values["module:act"], "e": values["module:block[0]"], "nothing": X}
    np.savez(tmp_path / "e.npz", **given, **({"y": values["output:0"]} if with_output else {}))
    np.save(tmp_path / "x.npy", X)
    onnx.save(exported(scoped=False), tmp_path / "m.onnx")
    flags = ("--input", "x.npy", "--expected", "e.npz", "--candidate", "onnxruntime")
    result = command("run", "m.onnx", *flags)
    assert result.named == [["c", "d", "e"]] and result.finding["proven"]


def test_a_constant_that_equals_a_value_of_the_agreeing_sample_was_probably_baked_in(tmp_path):
    model = model_of(
        """g (float[4, 8] ids) => (float[4, 8] y) { rows = Slice(table, start, stop)
            h = Add(ids, rows)  y = Tanh(h) }""",
        table=(16, 8),
        start=np.array([5]),
        stop=np.array([9]),
    )
    table = onnx.numpy_helper.to_array(model.graph.initializer[0])
    for past in (5, 7):
        rows = table[past : past + 4]
        values = {"input:x": X, "input:past_len": np.array(past), "module:positions": rows}
        recording = bisect_trt.Recording(values | {"output:0": np.tanh(X + rows)})
        recording.save(tmp_path / f"past{past}.npz")
    result = bisect_trt.run(model, tmp_path, candidate="onnxruntime", no_journal=True)
    (finding,) = result.findings
    assert outputs_of(finding) == ["rows"] and finding.proven
    assert finding.remarks == (
        "The outputs differ on past7.npz, and agree on past5.npz.",
        "rows reads the constant 5, which is the value of past_len in past5.npz. "
        "Tracing probably baked it in.",
    )
    assert "sound" not in str(result)


def test_values_that_match_nothing_are_no_agreement():
    sample = Sample("s", {"x": X}, inner={"module:gone": normal(3, 3)})
    found = simulate(exported(), {}, TamperedEngine(), samples=[sample])
    assert (found.verdict, states(found)["inner"]) == ("inconclusive", "not done")


def test_a_recording_of_another_model_is_refused():
    recording = recorded() | {"input:other": X}
    del recording["input:x"]
    with pytest.raises(bisect_trt.BisectError, match=r"recorded \(other, more\) cannot be paired"):
        bisect_trt.run(exported(), recording | {"input:more": X}, candidate="onnxruntime")


def test_a_tensor_that_hardly_feels_the_mistake_clears_nothing_before_it():
    """`s` agrees, though it comes after the mistake."""
    model = model_of(
        """g (float[4, 8] x) => (float[4, 8] y) { a = MatMul(x, w0)  b = Tanh(a)
            faint = Mul(b, tiny)  s = Add(faint, x)  c = MatMul(b, w1)  y = Add(c, s) }""",
        w0=W[0],
        w1=W[1],
        tiny=np.float32(1e-6),
    )
    b = np.tanh(a := 1.05 * X @ W[0])
    values = {"module:fc": a, "module:act": b, "module:mix": X + 1e-6 * b, "module:head": b @ W[1]}
    (finding,) = run(model, {"input:x": X, **values, "output:0": b @ W[1] + X}).findings
    assert (outputs_of(finding), finding.proven) == (["a"], True)


@pytest.mark.parametrize(("step", "verdict"), [("fc", "diverge"), ("head", "inconclusive")])
def test_a_label_that_stays_hides_no_mistake(step, verdict):
    text = """g (float[4, 8] x) => (y) {
        fc = MatMul(x, w0)  act = Relu(fc)  head = MatMul(act, w1)  y = ArgMax<axis = 1>(head) }"""
    model = model_of(text, w0=W[0], w1=W[1])
    for node in model.graph.node[:3]:
        node.name = f"/{node.name}/{node.op_type}"
    fc = X @ W[0] * (2 if step == "fc" else 1)
    head = np.maximum(fc, 0) @ W[1] * (2 if step == "head" else 1)
    values = {"module:fc": fc, "module:act": np.maximum(fc, 0), "module:head": head}
    found = run(model, {"input:x": X, **values, "output:0": head.argmax(1)[:, None]})
    assert found.verdict == verdict and f" {step}" in found.summary


@pytest.mark.parametrize(
    ("body", "theirs"),
    [
        ("v, y = TopK(r, k)", lambda r: 7 - np.argsort(-r[:, ::-1], kind="stable")),
        ("noise = RandomNormalLike(r)  y = Add(r, noise)", lambda r: r + normal(4, 8, seed=3)),
    ],
)
def test_ties_and_draws_are_the_frameworks_own_affair(body, theirs):
    model = model_of(f"g (float[4, 8] x) => (y) {{ r = Relu(x)  {body} }}", k=[8])
    r = np.maximum(X, 0)
    found = run(model, {"input:x": X, "module:act": r, "output:0": theirs(r)})
    assert (found.verdict, found.findings) == ("inconclusive", ())
    assert "a right export could give that" in found.summary


def test_swapped_output_names_are_told_and_shifted_input_names_are_not_followed():
    model = model_of(
        "g (float[4, 8] first, float[4, 8] x) => (b, a) { b = Sub(first, x)  a = Neg(x) }"
    )
    inputs = {"input:x": X, "input:y": 3 * X}
    right = inputs | {"output:b": -2 * X, "output:a": -3 * X}
    assert bisect_trt.run(model, right, candidate="onnxruntime").verdict == "agree"
    with pytest.raises(bisect_trt.BisectError, match="probably swapped"):
        bisect_trt.run(model, inputs | {"output:a": X, "output:b": X}, candidate="onnxruntime")


def test_a_value_that_another_tensor_has_already_confirms_nothing():
    """With the zeros in place of `x`, the sum would equal `bias`."""
    model = model_of(
        """g (float[4, 8] x) => (y) { a = MatMul(x, w0)  bias = Tanh(table)  s = Add(a, bias)
            c = MatMul(s, w1)  d = Tanh(c)  y = Add(d, x) }""",
        w0=W[0],
        w1=W[1],
        table=X[::-1],
    )
    bias = np.tanh(X[::-1])
    c = 2 * (X @ W[0] + bias) @ W[1]
    values = {"module:zeros": 0 * X, "module:bias": bias, "module:c": c, "module:d": np.tanh(c)}
    (finding,) = run(model, {"input:x": X, **values, "output:0": np.tanh(c) + X}).findings
    assert outputs_of(finding)[-1] == "c"


@pytest.mark.parametrize(("weight", "named"), [(1, ["s", "y"]), (1e-7, ["a", "s", "y"])])
def test_a_skip_is_cleared_only_by_a_tensor_that_would_show_its_error(weight, named):
    text = """g (float[4, 8] x) => (y) { a = MatMul(x, w0)  part = Mul(a, weight)  b = Add(part, x)
        s = Add(a, b)  y = Relu(s) }"""
    a = X @ W[0]
    b = weight * a + X
    model = model_of(text, w0=W[0], weight=np.float32(weight))
    (finding,) = run(model, {"input:x": X, "module:mix": b, "output:0": np.abs(a + b)}).findings
    assert outputs_of(finding) == named
