"""An error that only our own cuts and splices give is blamed on no node of the user's."""

import numpy as np
import pytest

from bisect_trt.core.experiment import Outcome, Status
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, named, parse, swapping

X = {"x": np.random.default_rng(0).standard_normal((4, 8)).astype(np.float32)}
CHAIN = (
    "g (float[4,8] x) => (float[4,8] y) "
    "{{ before = Sin(x)  middle = {}(before)  near = Abs(middle)  far = Cos(near)  y = Neg(far) }}"
)


def refusal(message, **more):
    return Outcome(Status.PARSE_ERROR, stage="parse", message=message, **more)


def objects_to_inputs(node, build):
    """As TensorRT does when a size is worked out from a float that it is fed."""
    fed = [value.name for value in build.model.graph.input if value.name != "x"]
    if node.name == "far" and fed:
        return refusal(f"Network input {fed[0]} is a shape tensor")
    if node.domain:
        node.op_type, node.domain = "Erf", ""


@pytest.mark.parametrize("operator", ["RandomNormalLike", "acme.Swirl"])
def test_a_model_that_fails_only_once_we_feed_it_values_is_inconclusive(operator):
    findings = simulate(parse(CHAIN.format(operator)), X, TamperedEngine(objects_to_inputs))
    assert (findings.verdict, findings.findings) == ("inconclusive", ())
    assert "Network input middle" in findings.summary


def test_a_random_operator_that_the_engine_refuses_is_named():
    engine = TamperedEngine(lambda node, _: refusal("no") if node.name == "middle" else None)
    findings = simulate(parse(CHAIN.format("RandomNormalLike")), X, engine)
    assert (findings.verdict, named(findings)) == ("fails", [["middle"]])


def test_an_error_about_a_value_fed_in_place_of_a_refused_node_ends_the_search():
    def edit(node, build):
        if node.name == "middle":
            return refusal("no", named_nodes={"middle": "no"})
        return objects_to_inputs(node, build)

    findings = simulate(parse(CHAIN.format("Tanh")), X, TamperedEngine(edit))
    assert (findings.verdict, named(findings)) == ("fails", [["middle"]])
    assert not findings.complete and "more to find" in findings.warnings[0]


def test_errors_with_one_first_line_are_told_apart_by_a_reason_that_may_be_cut_short():
    def edit(node, build):
        nodes = [each.name for each in build.model.graph.node]
        reason = "Resize dims should be non-negative"[: 4 + 6 * len(nodes)]
        if not {"near", "far"} <= set(nodes):
            reason = "Sizes differ" if "near" in nodes and len(nodes) < 3 else ""
        message = f"Myelin ([shape.cpp:1: check] \nIn y = f(x)\nError is:\n{reason})"
        return reason and Outcome(Status.BUILD_ERROR, stage="build", message=message)

    (finding,) = simulate(parse(CHAIN.format("Tanh")), X, TamperedEngine(edit)).findings
    assert [node.name for node in finding.nodes] == ["near", "far"]
    assert finding.message.endswith("check] Resize dims should be non-negative")


def test_a_random_operator_behind_a_plugin_is_not_accused():
    model = parse("""g (float[4,8] x) => (float[4,8] y) {
        plugin = acme.Swirl(x)  draw = RandomNormalLike(plugin)  y = Add(plugin, draw) }""")
    findings = simulate(model, X, swapping("plugin", "Erf"))
    assert (findings.verdict, findings.findings, len(findings.warnings)) == ("inconclusive", (), 2)


def test_an_invalid_model_with_a_random_operator_is_still_the_models_fault():
    model = parse("""g (float[n,8] x) => (float[] y) <int64[1] size = {5}> {
        draw = RandomNormalLike(x)  y = Reshape(draw, size) }""")
    engine = TamperedEngine(lambda node, _: refusal("no") if node.name == "y" else None)
    assert [finding.kind for finding in simulate(model, X, engine).findings] == ["model"]


def test_a_parser_that_names_a_node_which_is_gone_does_not_keep_the_search_going():
    engine = TamperedEngine(lambda node, _: refusal("no", named_nodes={"middle": "no"}))
    findings = simulate(parse(CHAIN.format("Tanh")), X, engine)
    assert named(findings) == [["middle"]] and not findings.complete
