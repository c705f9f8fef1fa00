import dataclasses
import re

import numpy as np
import onnx
import pytest

from bisect_trt.core.options import Request
from bisect_trt.definitions import in_standard_onnx
from bisect_trt.definitions.functions import read_functions
from bisect_trt.errors import InputError
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.ranking import learn_ranking
from bisect_trt.session.load import read_problem
from tests.fix.engines import fixed
from tests.fix.remedies import floats, model_of, operators
from tests.simulation.harness import simulate
from tests.support import ON_ORT, ROOT, TamperedEngine, named, run_on_ort, swapping

(MANUAL,) = re.findall(
    r"```onnx\n(.*?)```", (ROOT / "docs/guides/plugins.md").read_text(), re.DOTALL
)
X = {"x": floats(np.random.default_rng(0), 8, 8)}
CLIPPED = """g (float[8,8] x) => (float[8,8] y) {{
    a = MatMul(x, x)  clip = acme.SoftClip<limit=1.0{}>(a)  y = MatMul(clip, x) }}"""
RIGHT = run_on_ort(model_of(CLIPPED.format("").replace("acme.SoftClip<limit=1.0>", "Softsign")), X)[
    0
]


def loaded(tmp_path, model, definition=None, **flags):
    onnx.save(model, tmp_path / "m.onnx")
    if definition is not None:
        (tmp_path / "d.txt").write_text(definition)
        flags["definitions"] = [str(tmp_path / "d.txt")]
    return read_problem(Request(tmp_path / "m.onnx", **flags), tmp_path, []).graph


def with_function(attributes=""):
    model = model_of(CLIPPED.format(attributes), 17)
    model.functions.append(onnx.parser.parse_function(MANUAL))
    model.functions[0].domain = "acme"
    return model


def computing_it_as(op_type):
    """An engine whose plugin is that operator."""

    def edit(node, build):
        if node.op_type == "SoftClip":
            node.ClearField("attribute")
            swapping(node.name, op_type).edit(node, build)

    return TamperedEngine(edit)


def test_a_plugin_is_cleared_or_blamed_and_replaced_by_its_definition(tmp_path):
    model = loaded(tmp_path, model_of(CLIPPED.format("")), MANUAL).model
    assert simulate(model, X, computing_it_as("Softsign")).verdict == "agree"
    found = simulate(model, X, computing_it_as("Tanh"))
    assert named(found) == [["clip"]] and found.findings[0].proven

    fix = fixed(tmp_path / "f.onnx", model, X, computing_it_as("Tanh"))
    after = onnx.load(fix.path)
    assert fix.changes == ("replace the plugin clip with its definition",) and not after.functions
    np.testing.assert_allclose(run_on_ort(after, X)[0], RIGHT, atol=1e-5)


def test_a_right_plugin_stays_in_a_model_that_is_fixed_elsewhere(tmp_path):
    text = CLIPPED.format("").replace("y = MatMul(clip, x)", "y = Mish(clip)")
    model = loaded(tmp_path, model_of(text), MANUAL).model

    def edit(node, build):
        if node.op_type == "Mish":
            node.op_type = "Relu"
        computing_it_as("Softsign").edit(node, build)

    after = onnx.load(fixed(tmp_path / "f.onnx", model, X, TamperedEngine(edit)).path)
    assert "SoftClip" in operators(after) and not after.functions


@pytest.mark.parametrize("opset", [13, 17, 21])
def test_a_definition_is_converted_to_the_models_opset(tmp_path, opset):
    graph = loaded(tmp_path, model_of(CLIPPED.format(""), opset), MANUAL)
    np.testing.assert_allclose(run_on_ort(in_standard_onnx(graph).model, X)[0], RIGHT, atol=1e-5)


def newer(nodes):
    return f'<domain: "p", opset_import: ["": 20]> SoftClip (x) => (y) {{ {nodes} }}'


def test_a_newer_definition_may_hold_constants_in_any_form(tmp_path):
    definition = newer("axes = Constant<value_ints=[1]>()  m = ReduceMean(x, axes)  y = Sub(x, m)")
    graph = loaded(tmp_path, model_of(CLIPPED.format(""), 13), definition)
    a = X["x"] @ X["x"]
    expected = (a - a.mean(1, keepdims=True)) @ X["x"]
    np.testing.assert_allclose(run_on_ort(in_standard_onnx(graph).model, X)[0], expected, atol=1e-4)


def test_an_operator_that_the_models_opset_lacks_is_named(tmp_path):
    with pytest.raises(InputError, match="opset 13: that opset has no Gelu"):
        loaded(tmp_path, model_of(CLIPPED.format(""), 13), newer("y = Gelu(x)"))


def test_a_conversion_is_reported_for_the_nodes_that_replace_a_plugin(command, tmp_path):
    model = model_of(
        """g (float[1,6,4] boxes, float[1,6,2] scores)
        => (int32[1,1] count, float[1,2,4] found, float[1,2] sure, int32[1,2] labels) {
        count, found, sure, labels = EfficientNMS_TRT
            <score_threshold=0.3, iou_threshold=0.2, max_output_boxes=2>(boxes, scores) }"""
    )
    onnx.save(model, tmp_path / "m.onnx")
    result = command("fix", "m.onnx", "--fp16", "-o", "f.onnx", *ON_ORT)
    fix = result.json["fix"]
    assert not fix["converted_to"] and not fix["headroom"] and "gains no speed" in fix["costs"][0]
    assert 1 < len(fix["float32_nodes"]) <= fix["node_count"]
    assert f"of {fix['node_count']} nodes kept in FP32" in result.text


def test_the_models_own_function_stays_a_node_only_if_it_may_be_a_plugin(tmp_path):
    assert "SoftClip" not in operators(loaded(tmp_path, with_function()).model)
    marked = loaded(tmp_path, with_function(', plugin_version="1"'))
    assert "SoftClip" in operators(marked.model)
    np.testing.assert_allclose(run_on_ort(in_standard_onnx(marked).model, X)[0], RIGHT, atol=1e-5)
    (tmp_path / "p.so").write_bytes(b"\x7fELF SoftClip\0")
    by_library = loaded(tmp_path, with_function(), plugins=[str(tmp_path / "p.so")])
    assert "SoftClip" in operators(by_library.model)


def test_functions_are_read_from_a_model_too_and_may_call_each_other(tmp_path):
    helper = onnx.parser.parse_function(
        '<domain: "h", opset_import: ["": 17]> Inner (x) => (y) { y = Softsign(x) }'
    )
    outer = onnx.parser.parse_function(
        '<domain: "h", opset_import: ["": 17, "h": 1]> SoftClip (x) => (y) { y = h.Inner(x) }'
    )
    onnx.save(onnx.ModelProto(functions=[helper, outer]), tmp_path / "d.onnx")
    model = model_of(CLIPPED.format(""), 17)
    model.functions.extend(read_functions(tmp_path / "d.onnx"))
    standard = in_standard_onnx(Graph(model, tmp_path)).model
    np.testing.assert_allclose(run_on_ort(standard, X)[0], RIGHT, atol=1e-5)


@pytest.mark.parametrize(
    ("definition", "said"),
    [
        ("", "is not an ONNX function"),
        ("def soft_clip(x): pass", "is not an ONNX function"),
        (MANUAL.replace("SoftClip", "Other"), "the model has no such plugin"),
        (MANUAL.replace("(x) =>", "() =>"), "fewer inputs or outputs"),
        (MANUAL.replace("Abs(x)", "Abs(z)"), "definition"),
        (MANUAL.replace("Abs(x)", "Abs(x, x)"), "definition"),
        (MANUAL.replace("Abs(x)", "plugins.SoftClip(x)"), "definition"),
    ],
    ids=range(7),
)
def test_a_bad_definition_is_refused_with_its_cause(tmp_path, definition, said):
    with pytest.raises(InputError, match=said):
        loaded(tmp_path, model_of(CLIPPED.format(""), 17), definition)


def test_a_missing_plugin_is_replaced_by_the_command(command, tmp_path):
    onnx.save(model_of(CLIPPED.format("")), tmp_path / "m.onnx")
    (tmp_path / "d.txt").write_text(MANUAL)
    result = command("fix", "m.onnx", "--definitions", "d.txt", "-o", "f.onnx", *ON_ORT)
    assert result.status == 0 and "by the definition that you gave" in result.text
    np.testing.assert_allclose(run_on_ort(onnx.load(tmp_path / "f.onnx"), X)[0], RIGHT, atol=1e-5)


@pytest.mark.parametrize(("iou", "culprits"), [(0.2, []), (0.9, [["count"]])])
def test_a_suppression_plugin_with_a_wrong_threshold_is_blamed(iou, culprits):
    class Engine(TamperedEngine):
        def build(self, build):
            model = onnx.ModelProto.FromString(build.model.SerializeToString())
            for each in (a for node in model.graph.node for a in node.attribute):
                if each.name == "iou_threshold":
                    each.f = iou
            standard = in_standard_onnx(Graph(model, build.weights_folder)).model
            return super().build(dataclasses.replace(build, model=standard))

    model = model_of(
        """g (float[1,60,4] boxes, float[1,60,2] logits)
        => (int32[1,1] count, float[1,20,4] found, float[1,20] sure, int32[1,20] labels) {
        scores = Sigmoid(logits)  count, found, sure, labels = EfficientNMS_TRT
            <score_threshold=0.3, iou_threshold=0.2, max_output_boxes=20>(boxes, scores) }"""
    )
    rng = np.random.default_rng(0)
    feeds = {"boxes": rng.random((1, 60, 4), np.float32), "logits": floats(rng, 1, 60, 2)}
    found = simulate(model, feeds, Engine())
    assert named(found) == culprits and (culprits or found.verdict == "agree")


def test_labels_that_are_floats_may_change_places_at_a_near_tie():
    labels = np.float32([[4, 4, 2, 4, 4, 2, 3, 4, 4, 2]])
    ranking = learn_ranking(labels, [labels[:, [0, 2, 1, 3, 4, 5, 6, 7, 8, 9]]], [10])
    swapped = labels[:, [0, 1, 2, 3, 4, 5, 6, 7, 9, 8]]
    np.testing.assert_array_equal(ranking.in_order(labels, swapped), labels)
    assert not np.array_equal(ranking.in_order(labels, labels % 3), labels)


@pytest.mark.builder
def test_no_library_is_advised_for_an_engine_that_takes_no_plugins(command, tmp_path):
    onnx.save(model_of(CLIPPED.format("")), tmp_path / "m.onnx")
    step = command("run", "m.onnx").finding["next_step"]
    assert "--definitions" in step and "--plugins" not in step
