"""Which nodes a finding names, and how many findings one cause makes."""

import numpy as np
import pytest
from onnx import numpy_helper

import bisect_trt
from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.diagnose.prove import Standing, prove
from tests.diagnose.test_verdicts import line, run
from tests.simulation import grading
from tests.simulation.harness import simulate
from tests.simulation.rules import Rule
from tests.support import TamperedEngine, named, parse

X = np.random.default_rng(0).standard_normal((8, 8), np.float32)


def test_two_quantise_pairs_that_the_optimiser_merges_are_named_without_their_reader():
    model = parse("""g (float[8,8] x) => (float[8,8] y)
        <float fine = {0.02}, float coarse = {0.9}, int8 z = {0}> {
        a = Tanh(x)  q1 = QuantizeLinear(a, fine, z)  d1 = DequantizeLinear(q1, fine, z)
        q2 = QuantizeLinear(d1, coarse, z)  d2 = DequantizeLinear(q2, coarse, z)
        reader = Sin(d2)  y = Add(reader, a) }""")
    found = bisect_trt.run(model, X, candidate="onnxruntime")
    assert named(found) == [["q1", "d1", "q2", "d2"]] and found.findings[0].proven


@pytest.mark.builder
def test_a_dequantised_int32_bias_is_named_and_the_product_that_reads_it_is_not():
    model = parse("""g (float[8,8] x) => (float[8,8] y)
        <int32[8] b = {1,2,3,4,5,6,7,8}, float s = {0.1}, int32 z = {0}> {
        bias = DequantizeLinear(b, s, z)  product = Gemm(x, x, bias)  y = Relu(product) }""")
    assert named(bisect_trt.run(model, X, candidate="tensorrt-rtx")) == [["bias"]]


def layers(count, op_type="Sin"):
    body = " ".join(
        f"m{i} = MatMul(t{i}, w)  s{i} = {op_type}(m{i})  t{i + 1} = Add(s{i}, t{i})"
        for i in range(count)
    )
    model = parse(f"g (float[8,8] t0) => (float[8,8] t{count}) {{ {body} }}")
    model.graph.initializer.append(numpy_helper.from_array(X / 8, "w"))
    return model


def test_an_operator_that_builds_nowhere_is_one_finding_with_every_place():
    def refuse(node, build):
        if node.op_type == "Sin":
            return Outcome(Status.BUILD_ERROR, stage="build", message=f"No kernel for {node.name}.")

    found = simulate(layers(25), {"t0": X}, TamperedEngine(refuse))
    assert named(found) == [[f"s{i}" for i in range(25)]]
    assert found.findings[0].proven and "in 25 places" in found.summary


@pytest.mark.parametrize(("wrong", "groups"), [(range(12), [range(12)]), ((2, 7), [[2], [7]])])
def test_wrong_nodes_share_a_finding_only_if_no_node_like_them_is_right(wrong, groups):
    def swap(node, build):
        if node.name in {f"s{i}" for i in wrong}:
            node.op_type = "Cos"

    found = simulate(layers(12), {"t0": X}, TamperedEngine(swap))
    assert named(found) == [[f"s{i}" for i in group] for group in groups]
    assert all(finding.proven for finding in found.findings)


def test_no_fault_of_several_is_reported_twice():
    assert grading.trial("several", 25).grade == "exact"


def test_a_node_whose_wrong_values_do_not_bring_the_symptom_back_is_acquitted():
    """Cut out, `s` is wrong. The reference makes nothing of that, as only its sign is wrong."""
    model = parse("""g (float[8,8] x) => (float[8,8] y) {
        s = Identity(x)  a = Abs(s)  culprit = Sin(a)  y = Tanh(culprit) }""")

    def edit(node, build):
        node.op_type = {"s": "Neg", "culprit": "Cos"}.get(node.name, node.op_type)

    seen = []
    found = simulate(model, {"x": X}, TamperedEngine(edit), afterwards=lambda *a: seen.extend(a))
    assert named(found) == [["culprit"]]

    fault = seen[2].faults[0]
    builds = seen[1].engines.budget.builds
    proof = prove(fault.trial, fault.observation.symptom, {0}, {"s": -X})
    assert proof.standing is Standing.INNOCENT and proof.cured is None
    assert seen[1].engines.budget.builds == builds


def test_a_fault_upstream_of_the_first_that_is_found_is_searched_for():
    """Marks hide the earlier fault, and the splice at the later one cuts it off."""
    rules = [Rule("n8", fused=("n7", "n8")), Rule("n20")]
    found = run(line(), rules)
    assert named(found) == [["n7", "n8"], ["n20"]]
    steps = [record.nodes for record in found.experiments if record.step == "locate"]
    assert steps[0] > steps[-1]
