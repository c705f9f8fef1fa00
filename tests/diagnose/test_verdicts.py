"""A quick slice of the verdict benchmark, and seeded properties, on the simulated engine."""

import dataclasses

import numpy as np
import pytest

from bisect_trt.core.experiment import BuildConfig, Status
from bisect_trt.inputs.bind import Sample
from tests.simulation import grading, scenarios
from tests.simulation.engine import SimulatedEngine
from tests.simulation.harness import simulate
from tests.simulation.networks import Network
from tests.simulation.rules import Rule
from tests.support import named


@pytest.mark.parametrize("seed", [100, 103])
@pytest.mark.parametrize("kind", scenarios.KINDS)
def test_each_kind_of_scenario_gets_its_exact_answer(kind, seed):
    assert grading.trial(kind, seed, largest=130).grade == "exact"


@pytest.mark.parametrize("seed", range(201, 225, 2))
@pytest.mark.parametrize("kind", ["plain", "fp16_plain"])
def test_a_planted_node_is_always_found_through_rounding_noise(kind, seed):
    assert grading.trial(kind, seed, largest=80).grade == "exact"


def line(length=30):
    return Network(np.random.default_rng(0), [[index - 1] for index in range(length)])


def run(network, rules, outputs=None):
    model = network.model(outputs or [len(network.nodes) - 1])
    return simulate(model, {"x": network.input}, SimulatedEngine(rules))


def test_a_nan_that_our_marks_create_is_not_taken_for_a_hidden_nan_upstream():
    rules = [Rule("n8", "nan", fused=("n7", "n8")), Rule("n20", "nan", marked=("n20",))]
    assert named(run(line(), rules)) == [["n7", "n8"]]


def test_two_faults_that_each_give_the_same_nan_are_both_proven():
    network = Network(np.random.default_rng(0), [[-1], [0], [1], [0], [3], [2, 4]])
    for _ in range(3):
        network.add([len(network.nodes) - 1], "MatMul", np.full((8, 8), 0.1))
    findings = run(network, [Rule("n1", "nan"), Rule("n3", "nan")])
    assert named(findings) == [["n1"], ["n3"]] and all(f.proven for f in findings.findings)


def test_nodes_are_not_proven_guilty_because_smaller_cuts_do_not_build():
    refusal = Rule("n10", marked=("n10",), failure=Status.BUILD_ERROR, message="no")
    findings = run(line(), [Rule("n10"), refusal])
    assert "n10" in named(findings)[0] and not findings.findings[0].proven
    assert any("Making t10 an output" in warning for warning in findings.warnings)


def test_a_mask_with_one_wrong_element_is_shown_as_such():
    network = line(6)
    network.add([network.add([5], "Equal", 0.0)], "Identity")
    model = network.model([7])
    model.graph.output[0].type.tensor_type.elem_type = 9
    (finding,) = simulate(model, {"x": network.input}, SimulatedEngine([Rule("n6")])).findings
    assert (finding.nodes[0].name, finding.proven, finding.wrong_elements) == ("n6", True, 1)
    (element,) = finding.worst_elements
    assert (element.index, element.expected, element.actual) == ((0, 5), "False", "True")


def test_a_flaky_fault_comes_with_its_rate():
    (finding,) = run(line(), [Rule("n9", run_rate=0.4)]).findings
    assert finding.rate.varies == "run" and finding.rate.low < 0.4 < finding.rate.high


@pytest.mark.parametrize("place", [300, 1400])
def test_a_faint_fault_under_the_rounding_of_a_deep_model_is_named(place):
    findings = run(line(1500), [Rule(f"n{place}", "faint")])
    (output,) = findings.outputs
    assert 10 < output.error / output.noise < 40
    assert named(findings) == [[f"n{place}"]] and findings.findings[0].proven


def test_a_fault_that_shows_in_one_part_of_an_output_is_weighed_in_that_part():
    scenario = scenarios.make("faint", 31, None)
    assert grading.grade(scenario, grading.diagnose(scenario, 31)) == "exact"


def test_a_faint_fault_that_no_cut_shows_is_not_laid_where_it_crosses_the_threshold():
    scenario = scenarios.make("faint", 31, None)
    scenario.rules = [dataclasses.replace(rule, min_nodes=400) for rule in scenario.rules]
    findings = grading.diagnose(scenario, 31)
    assert findings.verdict == "inconclusive" and "n83" in findings.suspects


def test_a_race_that_needs_the_whole_model_is_followed_by_comparing_runs():
    race = Rule("n200", "faint", fused=("n199", "n200"), min_nodes=399, run_rate=0.6)
    findings = run(line(400), [race])
    (finding,) = findings.findings
    assert (finding.kind, finding.proven) == ("nondeterministic", False)
    assert named(findings) == [["n199", "n200"]] and finding.hidden_by == ("t199",)
    assert findings.cost.builds <= 22


def test_a_race_that_survives_a_cut_is_proven_in_a_large_model():
    findings = run(line(400), [Rule("n200", run_rate=0.6)])
    assert named(findings) == [["n200"]] and findings.findings[0].proven


def test_the_first_rounding_to_bf16_is_not_taken_for_a_cancellation():
    assert grading.trial("bf16_drift", 2).grade == "exact"


def overflowing(places):
    network = line(3)
    for _ in range(places):
        large = network.add([network.add([len(network.nodes) - 1], "Mul", 300.0)], "Mul", 900.0)
        network.add([network.add([network.add([large], "Mul", 1 / 900)], "Mul", 1 / 300)])
    return network


def in_half(network, rules=(), scale=1):
    model, feeds = network.model([len(network.nodes) - 1]), {"x": network.input * scale}
    return simulate(model, feeds, SimulatedEngine(rules), config=BuildConfig("fp16"))


def test_overflow_in_every_layer_is_one_finding_that_blames_no_reader():
    findings = in_half(overflowing(12))
    assert named(findings) == [[f"n{4 + 5 * layer}" for layer in range(12)]]
    assert findings.findings[0].proven and findings.cost.builds == 2


def test_an_engine_fault_behind_several_overflows_is_still_found():
    findings = in_half(overflowing(3), [Rule("n17")])
    assert named(findings) == [["n4", "n9", "n14"], ["n17"]]
    assert [finding.kind for finding in findings.findings] == ["precision", "operator"]


def test_an_input_beyond_fp16_is_named_as_such():
    network = Network(np.random.default_rng(0), [])
    network.add([network.add([-1], "Mul", 1e-3)], "Neg")
    assert in_half(network, scale=np.float32(1e5)).summary.startswith("The input x reaches")


@pytest.mark.parametrize(
    ("rules", "verdict"), [([], "agree"), ([Rule("n1500", above=9)], "diverge")]
)
def test_an_envelope_from_another_input_hides_no_fault(rules, verdict):
    network = line(1600)
    samples = [Sample(str(gain), {"x": network.input * np.float32(gain)}) for gain in (1, 20)]
    findings = simulate(network.model([1599]), {}, SimulatedEngine(rules), samples=samples)
    assert findings.verdict == verdict and named(findings) == [[rule.node] for rule in rules]
