"""`fix` on engines that are made to misbehave, and through the command on a real fault."""

import dataclasses
import functools
import json

import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import BuildConfig, Outcome, Status
from bisect_trt.fix import write
from bisect_trt.fix.repair import repair
from bisect_trt.fix.verifier import Verifier
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.symptom import Symptom
from tests.fix.engines import fixed, refusing
from tests.simulation import scenarios
from tests.simulation.harness import simulate
from tests.support import FIXTURES, ON_ORT, TamperedEngine, parse, run_on_ort, swapping

X = np.random.default_rng(0).standard_normal((4, 8)).astype(np.float32)
SIGN_FLIP = (FIXTURES / "sign_flip/model.onnx", "--input", FIXTURES / "sign_flip/bug.npy")


@pytest.fixture
def fix(tmp_path):
    def run(text, engine, x=X, **problem):
        path = tmp_path / "fixed.onnx"
        found = simulate(
            parse(text), {"x": x}, engine, afterwards=lambda *rest: repair(path, *rest), **problem
        )
        assert path.exists() == (found.fix.status == "fixed")
        return found, onnx.load(path) if path.exists() else None

    return run


def chain(*nodes):
    return f"g (float[4,8] x) => (float[4,8] y) {{ {'  '.join(nodes)} }}"


def replacing(old, new):
    def edit(node, build):
        node.op_type = new if node.op_type == old else node.op_type

    return edit


def test_a_wrong_operator_is_rewritten(fix):
    text = chain("a = Tanh(x)", "b = Softmax(a)", "y = Neg(b)")
    found, model = fix(text, TamperedEngine(replacing("Softmax", "Hardmax")))
    assert found.fix.changes == ("rewrite b with primitive operators",)
    assert found.fix.before[0].error > 0.5 > 1e-5 > found.fix.after[0].error
    assert len(found.fix.covers) == 3
    onnx.checker.check_model(model, full_check=True)


def test_a_fault_that_a_parse_error_covered_is_fixed_too(fix):
    def edit(node, build):
        if node.op_type == "Einsum" and not node.attribute[0].s.islower():
            return Outcome(Status.PARSE_ERROR, stage="parse", named_nodes={node.name: "capitals"})
        return replacing("Softmax", "Hardmax")(node, build)

    text = chain('a = Einsum<equation="IJ,IJ->IJ">(x, x)', "b = Softmax(a)", "y = Neg(b)")
    found, _ = fix(text, TamperedEngine(edit))
    assert [change.split()[1] for change in found.fix.changes] == ["a", "b"]
    assert [finding.kind for finding in found.findings] == ["unsupported", "operator"]
    assert found.findings[1].remarks[0].startswith("Seen in the changed model")
    assert not any(record.showed for record in found.experiments if record.outcome == "built")


def test_a_node_inside_a_body_is_rewritten(fix):
    text = """g (float[4,8] x) => (float[4,8] y) <bool yes = {1}> { a = Tanh(x)  y = If(yes) <
        then_branch = t () => (float[4,8] c) { b = Softmax(a)  c = Neg(b) },
        else_branch = e () => (float[4,8] d) { d = Neg(a) }> }"""
    found, _ = fix(text, TamperedEngine(replacing("Softmax", "Hardmax")))
    assert found.fix.changes == ("rewrite b with primitive operators",)


def test_when_nothing_works_it_says_what_was_tried(fix):
    found, _ = fix(chain("a = Neg(x)", "b = Tanh(a)", "y = Abs(b)"), swapping("b", "Sigmoid"))
    assert found.fix.status == "not fixed" and len(found.fix.attempts) >= 4
    assert all("off by" in attempt.result for attempt in found.fix.attempts)


def test_a_remedy_that_only_suits_the_given_sample_is_refused(fix):
    class Fitted(TamperedEngine):
        def run(self, feeds, experiment):
            outcome = super().run(feeds, experiment)
            rewritten = any("/Exp" in node.name for node in self.builds[-1].model.graph.node)
            if rewritten and "y" in outcome.tensors and not np.array_equal(feeds.get("x", X), X):
                outcome.tensors["y"] *= 2
            return outcome

    found, _ = fix(chain("y = Softmax(x)"), Fitted(replacing("Softmax", "Hardmax")))
    assert found.fix.status == "not fixed"


@pytest.mark.parametrize("on_the_sample", [False, True])
def test_an_input_that_cannot_be_judged_stops_a_fix_only_if_it_is_the_users(
    fix, monkeypatch, on_the_sample
):
    seen = Verifier._judged

    def blind(self, each, outcome):
        judged = seen(self, each, outcome)
        if each.given != on_the_sample or outcome.status is not Status.RAN:
            return judged
        found = {"y": Comparison(State.UNJUDGED, 0.5, reason="a near tie")}
        unjudged = dataclasses.replace(judged.observation, comparisons=found, symptom=Symptom({}))
        return dataclasses.replace(judged, observation=unjudged)

    monkeypatch.setattr(Verifier, "_judged", blind)
    found, _ = fix(chain("y = Softmax(x)"), TamperedEngine(replacing("Softmax", "Hardmax")))
    if on_the_sample:
        assert found.fix.attempts[0].result == "The output y cannot be judged: a near tie"
    assert found.fix.covers == (() if on_the_sample else ("sample",))


def test_a_healthy_model_is_left_alone(fix):
    assert fix(chain("y = Tanh(x)"), TamperedEngine())[0].fix.status == "not needed"


RMS_NORM = """g (float[4,8] x) => (float[4,8] y) <int64[1] last = {-1}, float mask = {-1e30}> {
    square = Mul(x, x)  mean = ReduceMean(square, last)  root = Sqrt(mean)  unit = Div(x, root)
    floored = Max(unit, mask)  y = Tanh(floored) }"""


def test_an_overflow_that_the_engine_hides_is_fixed_all_the_same(fix):
    """ONNX Runtime's CPU provider computes FP16 in FP32. The mask is clamped to no harm."""
    found, model = fix(RMS_NORM, TamperedEngine(), 900 * X, config=BuildConfig("fp16"))
    assert found.fix.float32_nodes == ("square", "mean", "root")
    assert "--layerPrecisions=square:fp32,mean:fp32,root:fp32" in found.fix.older_flags
    types = {v.name: v.type for v in onnx.shape_inference.infer_shapes(model).graph.value_info}
    made = {n.name: types[n.output[0]].tensor_type.elem_type for n in model.graph.node[:-1]}
    assert (made["square"], made["unit"]) == (onnx.TensorProto.FLOAT, onnx.TensorProto.FLOAT16)


def test_the_command_fixes_a_real_fusion_and_keeps_the_interface(command, tmp_path):
    before = SIGN_FLIP[0].read_bytes()
    result = command("fix", *SIGN_FLIP, *ON_ORT, "-o", "fixed.onnx")
    assert result.status == 0 and "FIXED" in result.out and "ms before" in result.text
    original, fixed = onnx.load(SIGN_FLIP[0]), onnx.load(tmp_path / "fixed.onnx")
    assert (fixed.graph.input, fixed.graph.output) == (original.graph.input, original.graph.output)
    feeds = {"x": np.load(SIGN_FLIP[2])}
    np.testing.assert_allclose(
        run_on_ort(fixed, feeds, optimised=True), run_on_ort(original, feeds), atol=1e-4
    )
    assert SIGN_FLIP[0].read_bytes() == before

    again = command("fix", *SIGN_FLIP, *ON_ORT, "-o", "fixed.onnx")
    assert again.status == 2 and "never overwrites" in again.err


def test_saved_findings_are_fixed_without_a_second_search(command, tmp_path):
    searched = command("run", *SIGN_FLIP, *ON_ORT, "--json", "saved.json")
    result = command("fix", "saved.json", "-o", "fixed.onnx", "--no-journal")
    assert (searched.status, result.status) == (1, 0) and len(result.named[0]) == 9
    assert "locate" not in {record["step"] for record in result.json["experiments"]}

    saved = json.loads((tmp_path / "saved.json").read_text())
    for change, message in (
        ({"flags": [*saved["flags"], "--python=./theirs"]}, "never taken from a file"),
        ({"flags": ["--what"]}, "are not valid"),
        ({"flags": None}, "does not hold the flags"),
        ({"model": {**saved["model"], "sha256": "0"}}, "has changed"),
        ({"model": {}}, "is not there"),
    ):
        (tmp_path / "other.json").write_text(json.dumps({**saved, **change}))
        refused = command("fix", "other.json", "-o", "other.onnx")
        assert refused.status == 2 and message in refused.err


def test_large_weights_are_written_beside_the_model(tmp_path, monkeypatch):
    from bisect_trt.graph.load import prepare

    model = parse("g (float[2,64] x) => (float[] y) { y = MatMul(x, w) }")
    weight = np.arange(64 * 64, dtype=np.float32).reshape(64, 64)
    model.graph.initializer.append(onnx.numpy_helper.from_array(weight, "w"))
    monkeypatch.setattr(write, "_MOST_INLINE_BYTES", 1000)
    with write.staged(prepare(model, tmp_path / "m.onnx", tmp_path), [], tmp_path / "f.onnx"):
        assert not (tmp_path / "f.onnx").exists()
    assert (tmp_path / "f.onnx.data").stat().st_size == weight.nbytes
    (stored,) = onnx.load(tmp_path / "f.onnx").graph.initializer
    np.testing.assert_array_equal(onnx.numpy_helper.to_array(stored), weight)


@pytest.mark.builder
def test_with_no_gpu_a_model_that_only_builds_is_not_written(command, tmp_path):
    folder = FIXTURES / "capital_einsum"
    flags = ("--input", folder / "bug.npy", "-o", "f.onnx")
    result = command("fix", folder / "model.onnx", *flags, CUDA_VISIBLE_DEVICES="")
    assert result.status == 3 and not (tmp_path / "f.onnx").exists()
    assert result.json["fix"]["changes"] == ["rewrite scores and mix in plain lower-case letters"]


@pytest.mark.parametrize(
    "kind", ["fp16_overflow", "fp16_underflow", "fp16_cancellation", "fp16_clamped_constant"]
)
def test_each_limit_of_a_format_is_fixed_with_a_few_nodes_in_fp32(kind, tmp_path):
    scenario = scenarios.make(kind, 1, largest=80)
    found = simulate(
        scenario.network.model(scenario.outputs),
        {"x": scenario.network.input},
        scenario.engine(),
        afterwards=functools.partial(repair, tmp_path / "fixed.onnx"),
        config=BuildConfig(scenario.precision),
    )
    assert found.fix.status == "fixed" and found.fix.after[0].error < 0.03
    assert scenario.answers[0].nodes <= set(found.fix.float32_nodes)
    assert len(found.fix.float32_nodes) <= 3


def test_a_model_that_is_right_in_fp16_is_written_as_it_was_converted(fix):
    found, model = fix(chain("y = Tanh(x)"), TamperedEngine(), config=BuildConfig("fp16"))
    assert found.fix.changes == ("convert it to FP16",)
    assert [node.op_type for node in model.graph.node] == ["Cast", "Tanh", "Cast"]


@pytest.mark.parametrize("factor, again", [(1, False), (1 + 1e-6, False), (1.005, True)])
def test_the_file_is_checked_in_full_unless_it_gives_the_drafts_outputs(tmp_path, factor, again):
    def is_of_the_file(build):
        return build.weights_folder != engine.builds[0].weights_folder

    class Refusing(TamperedEngine):
        info = dataclasses.replace(TamperedEngine.info, float32_bits=7)  # So it needs stretches.

        def run(self, feeds, experiment):
            if is_of_the_file(self.builds[-1]):
                feeds = {name: factor * value for name, value in feeds.items()}
            return super().run(feeds, experiment)

    body = "a = MatMul(x, x)  b = Softmax(a)  c = Tanh(b)  y = MatMul(c, x)"
    model, engine = parse(f"g (float[8,8] x) => (float[8,8] y) {{ {body} }}"), Refusing()
    engine.edit = refusing("Softmax").edit
    x = np.random.default_rng(0).standard_normal((8, 8), np.float32)
    assert fixed(tmp_path / "fixed.onnx", model, {"x": x}, engine).status == "fixed"
    of_the_file = next(n for n, build in enumerate(engine.builds) if is_of_the_file(build))
    marked = [n for n, build in enumerate(engine.builds) if len(build.experiment.outputs) > 1]
    assert min(marked) < of_the_file and (max(marked) > of_the_file) == again
