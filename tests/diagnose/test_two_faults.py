"""Two faults in one model: neither is acquitted by the other, or given the other's marks."""

import functools
from dataclasses import dataclass

import numpy as np
import pytest

from bisect_trt.core.experiment import Outcome, Status
from bisect_trt.fix.repair import repair
from tests.diagnose.test_verdicts import line, run
from tests.simulation.engine import KERNELS, SimulatedEngine
from tests.simulation.harness import simulate
from tests.simulation.networks import Network
from tests.simulation.rules import Rule
from tests.simulation.scenarios import tags
from tests.support import named

SPOILT = {
    "zeros": np.zeros_like,
    "all NaN": lambda value: value * np.nan,
}


@dataclass(frozen=True)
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
