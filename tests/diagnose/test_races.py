"""A race beside a steady fault, or beneath rounding: a lucky run clears and blames nothing."""

import dataclasses
import functools
import itertools

import numpy as np
import pytest

from bisect_trt.engines.custom import CustomEngine
from bisect_trt.fix.repair import repair
from tests.diagnose.test_pieces import residual
from tests.diagnose.test_two_faults import OwnKernelsOnly, fused
from tests.diagnose.test_verdicts import run
from tests.simulation.engine import SimulatedEngine
from tests.simulation.harness import simulate
from tests.simulation.hiding import case, deep
from tests.simulation.networks import Network
from tests.simulation.rounding import RoundingEngine
from tests.simulation.rules import Rule
from tests.simulation.scenarios import tags
from tests.support import named


def race(first, effect="faint", rate=0.4):
    return Rule(f"n{first + 1}", effect, fused=tags([first, first + 1]), run_rate=rate)


def kinds(findings):
    assert all(each.proven for each in findings.findings) and not findings.warnings
    pairs = zip(named(findings), findings.findings, strict=True)
    return {tuple(names): (each.kind, each.rate is not None) for names, each in pairs}


@pytest.mark.parametrize("effect", ["slight", "faint"])
@pytest.mark.parametrize(("size", "first", "steady"), [(40, 11, 28), (40, 26, 8), (70, 21, 53)])
def test_a_race_beside_a_steady_fault_is_named_as_a_race(size, first, steady, effect):
    findings = run(residual(size), [race(first, effect), Rule(f"n{steady}")])
    assert kinds(findings) == {
        tags([first, first + 1]): ("nondeterministic", True),
        (f"n{steady}",): ("operator", False),
    }


@pytest.mark.parametrize(("first", "steady"), [(5, 25), (25, 5)])
def test_a_steady_fault_is_not_taken_for_another_place_of_a_race(first, steady):
    network = Network(np.random.default_rng(0), [[-1]])
    for index in range(1, 36):
        network.add([index - 1], {5: "Tanh", 6: "Identity"}.get(index % 20))
    findings = run(network, [race(first), Rule(f"n{steady}")])
    assert kinds(findings) == {
        tags([first, first + 1]): ("nondeterministic", True),
        (f"n{steady}",): ("operator", False),
    }


def test_a_race_that_no_cut_shows_and_a_steady_fault_are_both_reported():
    needs_all = dataclasses.replace(race(21), min_nodes=70)
    findings = run(residual(70), [needs_all, Rule("n53")])
    first, second = findings.findings
    assert (first.kind, first.proven) == ("nondeterministic", False) and "n22" in named(findings)[0]
    assert (named(findings)[1], second.kind, second.proven) == (["n53"], "operator", True)


@pytest.mark.parametrize(("first", "steady"), [(11, 27), (26, 7)])
def test_fix_cures_a_race_and_a_steady_fault(tmp_path, first, steady):
    network = residual(40)
    findings = simulate(
        network.model([39]),
        {"x": network.input},
        OwnKernelsOnly([race(first), fused(steady, steady + 1)]),
        afterwards=functools.partial(repair, tmp_path / "fixed.onnx"),
    )
    assert sorted(each.kind for each in findings.findings) == ["fusion", "nondeterministic"]
    assert findings.fix.status == "fixed"


@dataclasses.dataclass(frozen=True)
class Jitter(Rule):
    """Other wrong values in every run that it strikes."""

    size: float = 0.5
    rng: np.random.Generator = dataclasses.field(default_factory=lambda: np.random.default_rng(0))

    def corrupt(self, value, inputs):
        return value * (1 + self.size * self.rng.standard_normal(value.shape))


def changing_sums(node):
    return Jitter(f"n{node}", size=2e-7)


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("rate", "noise"), [(0.9, False), (0.5, True)])
def test_where_hardly_a_result_recurs_no_healthy_node_is_proven(rate, noise, seed):
    network = residual(40)
    rules = [Rule("n8"), Jitter("n27", run_rate=rate), *[changing_sums(36)] * noise]
    findings = simulate(network.model([39]), {"x": network.input}, SimulatedEngine(rules, seed))
    assert kinds(findings) == {("n8",): ("operator", False), ("n27",): ("nondeterministic", True)}
    assert not any("stale memory" in text for each in findings.findings for text in each.remarks)


class AllNan(Rule):
    def corrupt(self, value, inputs):
        return np.full_like(value, np.nan)


@pytest.mark.parametrize("seed", range(4))
def test_a_race_after_a_nan_is_named_as_a_race(seed):
    network = residual(40)
    rules = [AllNan("n8"), Jitter("n27", run_rate=0.4)]
    findings = simulate(network.model([39]), {"x": network.input}, SimulatedEngine(rules, seed))
    assert kinds(findings) == {("n8",): ("operator", False), ("n27",): ("nondeterministic", True)}


@pytest.mark.parametrize("seed", range(4))
def test_a_race_before_a_nan_is_named_rightly_or_not_at_all(seed):
    network = residual(40)
    rules = [Jitter("n7", run_rate=0.5), Rule("n27", "nan")]
    findings = simulate(network.model([39]), {"x": network.input}, SimulatedEngine(rules, seed))
    found = dict(zip(map(tuple, named(findings)), findings.findings, strict=True))
    assert found.pop(("n27",)).kind == "operator"
    assert found.keys() <= {("n7",)} and all(each.rate for each in found.values())
    assert not any("when it is made an output" in warning for warning in findings.warnings)


def test_sums_in_a_changing_order_are_not_where_a_race_begins():
    needs_all = Jitter("n52", run_rate=0.5, min_nodes=70)
    (names,) = named(run(residual(70), [changing_sums(3), needs_all]))
    assert "n52" in names and "n3" not in names


def test_such_sums_leave_a_steady_fault_steady():
    findings = run(residual(70), [changing_sums(3), Rule("n52")])
    assert kinds(findings) == {("n52",): ("operator", False)}


def test_a_race_that_the_outputs_rounding_covers_is_seen_in_its_stretch():
    class SometimesOff(RoundingEngine):
        def build(self, model):
            runs = [RoundingEngine(faults).build(model) for faults in ({}, {"u14": (1.01, 0)})]
            count = itertools.count(1)
            return lambda feeds: runs[next(count) % 4 == 0](feeds)

    findings = simulate(*case(deep(), rows=64), CustomEngine(SometimesOff()))
    assert findings.verdict == "inconclusive" and "gets t14 wrong" in findings.summary


@pytest.mark.parametrize("steady", [Rule("n53"), Rule("n53", "rows")])
def test_a_race_that_spoils_every_run_does_not_hide_a_larger_fault_below(steady):
    findings = run(residual(70), [Jitter("n21", size=0.1), steady])
    assert named(findings) == [["n21"], ["n53"]] and not findings.warnings
