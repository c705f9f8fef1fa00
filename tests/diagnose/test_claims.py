"""What is said of expected outputs, of an engine file and of another interpreter."""

import random
from dataclasses import replace

import numpy as np
import pytest

from bisect_trt.core.experiment import EngineInfo
from bisect_trt.diagnose.record import Record
from bisect_trt.engines.budget import Budget
from bisect_trt.engines.oracle import Engines
from bisect_trt.numerics.compare import Tolerance
from bisect_trt.session.versions import diagnose_under_each
from tests.simulation.harness import simulate
from tests.support import TamperedEngine, parse, run_on_ort

# Every value lies on a tie of the quantiser, so that rounding excuses an error of any size.
TIES = parse("""g (float[64] x) => (float[64] y) <float s = {0.7}, float third = {0.35}> {
    a = Mul(x, third)  q = QuantizeLinear(a, s)  d = DequantizeLinear(q, s)  y = Add(d, a) }""")
X = {"x": np.ones(64, np.float32)}
(Y,) = run_on_ort(TIES, X)


def expecting(times, **problem):
    return simulate(TIES, X, TamperedEngine(), expected={"y": Y * np.float32(times)}, **problem)


@pytest.mark.parametrize(("times", "judge"), [(2, None), (1.1, Tolerance(atol=1e-3))])
def test_noise_does_not_make_an_export_sound(times, judge):
    findings = expecting(times, judge=judge)
    (finding,) = findings.findings
    assert (finding.kind, finding.proven, findings.notes) == ("export", False, ())
    assert f"off by {times - 1:.0%}, which the model's own rounding" in finding.summary


@pytest.mark.parametrize(("times", "judge"), [(1.1, None), (2, Tolerance(atol=9))])
def test_expected_outputs_that_pass_but_are_not_close_get_their_figure(times, judge):
    findings = expecting(times, judge=judge)
    assert (findings.verdict, findings.notes) == ("agree", ())
    assert f"y is off by {times - 1:.0%}" in findings.warnings[0]


def test_expected_outputs_that_are_close_make_the_export_sound():
    assert "the export is sound" in expecting(1.001).notes[0]


class WithFile(TamperedEngine):
    def __init__(self, times):
        super().__init__()
        self.times = np.float32(times)

    def run(self, feeds, experiment):
        outcome = super().run(feeds, experiment)
        outcome.tensors["y"] *= self.times if experiment.engine_file else 1
        return outcome


@pytest.mark.parametrize(
    ("times", "judge", "verdict", "agrees"),
    [
        (1, None, "agree", True),
        (1.1, None, "agree", False),
        (2, None, "inconclusive", False),
        (1.01, Tolerance(atol=1e-4), "inconclusive", False),
    ],
)
def test_an_engine_file_agrees_only_if_it_is_close(times, judge, verdict, agrees, tmp_path):
    (file := tmp_path / "model.engine").write_bytes(b"plan")
    findings = simulate(TIES, X, WithFile(times), engine_file=str(file), judge=judge)
    assert findings.verdict == verdict
    assert ("Your engine file agrees with the reference too." in findings.notes) == agrees


class Flaky(TamperedEngine):
    def __init__(self, version, rate):
        super().__init__()
        self.info, self.rate = EngineInfo("flaky", version), rate
        self.random = random.Random(0)

    def run(self, feeds, experiment):
        outcome = super().run(feeds, experiment)
        wrong = self.random.random() < self.rate
        outcome.tensors["y"] *= -1 if wrong else 1
        return outcome


@pytest.mark.parametrize(
    ("rates", "second"),
    [((0.3, 0.3), "wrong"), ((1, 0.3), "wrong"), ((0.3, 0), "right")],
    ids=["equally flaky", "only rarer", "cured"],
)
def test_another_interpreter_is_advised_only_if_it_is_always_right(rates, second):
    record = Record(Budget())

    def compare(whole, session, _):
        sessions = [
            replace(session, engines=Engines(Flaky(version, rate), Budget()), python=version)
            for version, rate in zip("12", rates, strict=True)
        ]
        diagnose_under_each(whole.problem, sessions, record)

    model = parse("g (float[64] x) => (float[64] y) { y = Sin(x) }")
    simulate(model, X, TamperedEngine(), afterwards=compare)
    (finding,) = record.findings().findings
    assert [row.whole for row in finding.versions] == ["wrong", second]
    assert ("upgrade" in finding.next_step) == (second == "right")
