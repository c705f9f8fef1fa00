"""Large models are searched in pieces. A whole build is as many nodes as the model has."""

import functools

import numpy as np
import onnx
import pytest

import bisect_trt
from bisect_trt.engines.custom import CustomEngine
from bisect_trt.fix.repair import repair
from tests.simulation.engine import SimulatedEngine
from tests.simulation.harness import simulate, whole_builds
from tests.simulation.hiding import case, deep, diagnose
from tests.simulation.networks import Network
from tests.simulation.rounding import RoundingEngine
from tests.simulation.rules import Rule
from tests.simulation.scenarios import tags
from tests.support import named

SIZE = 400


@functools.cache
def residual(size=SIZE):
    """Blocks of five nodes, with a skip around each."""
    parents = [[i - 1] if i % 5 or not i else [i - 1, i - 5] for i in range(size)]
    return Network(np.random.default_rng(0), parents)


def run(rules, outputs=(SIZE - 1,), engine=None, network=None, **options):
    network = network or residual()
    model, engine = network.model(list(outputs)), engine or SimulatedEngine(rules)
    return simulate(model, {"x": network.input}, engine, **options)


def proven(findings):
    assert all(finding.proven for finding in findings.findings)
    return named(findings)


@pytest.mark.parametrize("node", [2, 103, 212, 391])
def test_a_plain_fault_takes_at_most_two_and_a_half_whole_builds(node):
    findings = run([Rule(f"n{node}")], outputs=(SIZE - 1, 150))
    assert proven(findings) == [[f"n{node}"]] and whole_builds(findings) <= 2.5


@pytest.mark.parametrize("node", [212, 268, 391])
def test_a_nan_is_found_and_seen_in_place_by_one_marked_build(node):
    findings = run([Rule(f"n{node}", "nan")])
    assert proven(findings) == [[f"n{node}"]] and whole_builds(findings) < 3.1
    assert sum(build.nodes == SIZE for build in findings.experiments) == 2


def test_a_nan_that_the_marks_of_stretches_hide_is_found_in_its_piece():
    findings = run([Rule("n213", "nan", fused=tags(range(208, 214)))])
    assert proven(findings) == [list(tags(range(208, 214)))]


def test_a_race_that_only_the_first_part_of_the_model_has_is_not_taken_for_the_users():
    class RacesWhenCutOff(SimulatedEngine):
        def load(self, model):
            self.rules = [own if len(model.graph.node) < SIZE else real]
            return super().load(model)

    real = Rule("n213", "faint", fused=("n212", "n213"), run_rate=0.5)
    own = Rule("n207", "faint", min_nodes=170, run_rate=0.5)
    findings = run([], engine=RacesWhenCutOff())
    (finding,) = findings.findings
    assert "n213" in named(findings)[0] and "n207" not in named(findings)[0]
    assert (finding.proven, finding.hidden_by) == (False, ("t212",))


@pytest.mark.parametrize("first", [12, 199, 200, 304])
def test_a_hidden_fault_takes_at_most_five_whole_builds_wherever_a_piece_ends(first):
    chain = tags(range(first, first + 3))
    findings = run([Rule(chain[-1], fused=chain)])
    assert proven(findings) == [list(chain)] and whole_builds(findings) <= 5
    assert findings.findings[0].hidden_by


@pytest.mark.parametrize("rate", [1.0, 0.5])
def test_a_builder_that_times_rebuilds_the_model_only_if_the_piece_is_sometimes_right(rate):
    engine = SimulatedEngine([Rule("n212", build_rate=rate)], seed=2, repeatable=False)
    findings = run([], engine=engine)
    assert proven(findings) == [["n212"]]
    assert (findings.findings[0].rate is None) == (whole_builds(findings) < 3) == (rate == 1)


def test_a_fault_that_no_piece_shows_is_not_lost_behind_one_that_a_piece_does():
    findings = run([Rule("n52", min_nodes=150), Rule("n302")])
    assert sorted(named(findings)) == [["n302"], ["n52"]]
    assert [finding.proven for finding in findings.findings] == [False, True]


def test_a_piece_that_is_wrong_only_for_its_own_outputs_is_not_blamed():
    ends = [Rule(f"n{i}", marked=(f"n{i}",)) for i in range(15, 30, 5)]
    assert proven(run([*ends, Rule("n302")])) == [["n302"]]


def test_a_nan_that_only_a_piece_gives_is_not_taken_for_the_users():
    class NanWhenFed(SimulatedEngine):
        def load(self, model):
            fed = any(value.name == "t301" for value in model.graph.input)
            self.rules = [real, *[Rule("n302", "nan")] * (fed or len(model.graph.node) < 200)]
            return super().load(model)

    real = Rule("n52", "nan", min_nodes=200)
    assert named(run([], engine=NanWhenFed())) == [["n52"]]


def test_a_nan_does_not_cover_a_fault_above_it_that_no_piece_shows():
    findings = run([Rule("n52", min_nodes=150), Rule("n302", "nan")])
    assert named(findings) == [["n302"]] and "gets t52 wrong" in findings.warnings[0]


def test_a_fault_that_needs_an_unused_node_has_no_trigger():
    network = Network(np.random.default_rng(0), [[i - 1] for i in range(12)] + [[5]])
    model = network.model([11, 2, 12])
    model.graph.output.pop()
    engine = SimulatedEngine([Rule("n6", linked=("n5", "n12"))])
    (finding,) = simulate(model, {"x": network.input}, engine).findings
    assert "n6" in [node.name for node in finding.nodes] and finding.triggered_by == ()


def test_the_working_copy_is_not_built_whole_once_a_piece_gives_the_files_wrong_values(tmp_path):
    model, feeds = case(deep(30), rows=8)
    onnx.save(model, tmp_path / "model.onnx")
    result = bisect_trt.run(
        tmp_path / "model.onnx", feeds, candidate=RoundingEngine({"v20": (-5, 0)})
    )
    assert proven(result) == [["v20"]]
    assert sum(build.nodes == len(model.graph.node) for build in result.experiments) == 1


def test_a_race_in_several_places_is_one_finding_and_is_fixed_in_all(tmp_path):
    network = Network(np.random.default_rng(0), [[-1]])
    for index in range(1, 90):
        network.add([index - 1], {1: "Tanh", 2: "Identity"}.get(index % 20))
    places = [tags([first, first + 1]) for first in (1, 21, 61)]
    races = [Rule(place[-1], "faint", fused=place, run_rate=0.5) for place in places]
    fix = functools.partial(repair, tmp_path / "fixed.onnx")
    findings = run(races, [89], network=network, afterwards=fix)
    assert proven(findings) == [[name for place in places for name in place]]
    assert findings.findings[0].hidden_by == ("t1", "t21", "t61")
    assert findings.fix.status == "fixed"


class WrongWhenMarked(RoundingEngine):
    """`t9` is far off wherever it is an output."""

    def build(self, model):
        marked = any(value.name.startswith("t9") for value in model.graph.output)
        return RoundingEngine({**self.faults, **({"t9": (-9, 0)} if marked else {})}).build(model)


def test_a_stretch_that_only_our_mark_makes_wrong_accuses_nothing():
    findings = simulate(*case(deep(), rows=64), CustomEngine(WrongWhenMarked()))
    assert (findings.verdict, findings.warnings) == ("agree", ())
    assert any("gets t9 wrong. Your build does not" in note for note in findings.notes)
    assert findings.reach.worst < 0.01


def test_such_a_stretch_hides_no_real_fault():
    engine = CustomEngine(WrongWhenMarked({"v14": (1.015, 0)}))
    alone = diagnose(case(deep()), {"v14": 1.015})
    assert proven(simulate(*case(deep()), engine)) == proven(alone) == [["v14"]]
