"""Two faults in one model: neither is acquitted by the other, or given the other's marks."""

import dataclasses
import functools

import numpy as np
import pytest

from benchmarks.simulation.engine import KERNELS, SimulatedEngine
from benchmarks.simulation.harness import simulate
from benchmarks.simulation.networks import Network
from benchmarks.simulation.rules import Rule
from benchmarks.simulation.scenarios import tags
from bisect_trt.experiment import Outcome, Status
from bisect_trt.fix.repair import repair
from tests.diagnose.test_pieces import residual
from tests.diagnose.test_verdicts import line, run
from tests.support import named

SPOILT = {
    "zeros": np.zeros_like,
    "all NaN": lambda value: value * np.nan,
}


@dataclasses.dataclass(frozen=True)
class Spoils(Rule):
    def corrupt(self, value, inputs):
        return SPOILT[self.effect](value)


def fused(first, last, effect="offset"):
    return Rule(f"n{last}", effect, fused=tags(range(first, last + 1)))


def chain(length, joins):
    """Each node reads the one before it, unless `joins` gives it other parents."""
    return Network(np.random.default_rng(0), [joins.get(i, [i - 1]) for i in range(length)])


class OwnKernelsOnly(SimulatedEngine):
    def build(self, build):
        if any(node.op_type not in KERNELS for node in build.model.graph.node):
            return Outcome(Status.BUILD_ERROR, stage="build", message="No kernel was found.")
        return super().build(build)


@pytest.mark.parametrize("effect", SPOILT)
def test_fix_also_cures_a_fault_that_another_covers(tmp_path, effect):
    network, covering = line(30), Spoils("n20", effect, fused=("n19", "n20"))
    findings = simulate(
        network.model([29]),
        {"x": network.input},
        OwnKernelsOnly([fused(7, 10), covering]),
        afterwards=functools.partial(repair, tmp_path / "fixed.onnx"),
    )
    assert ["n19", "n20"] in named(findings)
    assert findings.fix.status == "fixed" and len(findings.fix.changes) == 2


def test_a_fault_above_is_not_hidden_by_marking_all_that_the_later_one_reads():
    findings = run(chain(30, {12: [10, 11]}), [fused(9, 11), Rule("n12")])
    assert named(findings) == [["n9", "n10", "n11"], ["n12"]]


def test_a_fault_that_a_larger_one_drowns_is_not_acquitted():
    findings = run(chain(100, {95: [60, 94]}), [fused(18, 22), Rule("n90", "faint")])
    assert named(findings) == [list(tags(range(18, 23))), ["n90"]] and not findings.warnings


@pytest.mark.parametrize("effect", ["offset", "element", "nan"])
def test_a_finding_is_hidden_only_by_marks_of_its_own(effect):
    findings = run(line(), [fused(10, 12), fused(14, 16, effect=effect)])
    assert findings.findings[-1].hidden_by == ("t14",)


def test_both_marks_are_named_where_one_fault_needs_both():
    rules = [Rule("n12", linked=("n10", "n11", "n12"), unmarked=(tag,)) for tag in ("n10", "n11")]
    (finding,) = run(line(), rules).findings
    assert sorted(finding.hidden_by) == ["t10", "t11"]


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
