import dataclasses

import numpy as np
import onnx
import pytest

from bisect_trt.core.experiment import Span
from bisect_trt.engines.table import ENGINES
from tests.simulation.harness import simulate
from tests.support import ON_ORT, TamperedEngine, named, parse

MODEL = """g (float[n,8] x) => (float[n,8] y)
    <int64[1] first = {0}, int64[1] last = {1}, int64[1] eight = {8}> {
    a = Tanh(x)  dims = Shape(a)  rows = Slice(dims, first, last)  size = Concat<axis=0>
    (rows, eight)
    b = Reshape(a, size)  bad = Sin(b)  y = Neg(bad) }"""
X = {"x": np.random.default_rng(0).standard_normal((1, 8)).astype(np.float32)}
PROFILE = ({"x": Span(((1, 8), (32, 8), (32, 8)))},)


class RowEngine(TamperedEngine):
    """Passes the rows that `bad` makes through `damage`. All later nodes work row by row."""

    def __init__(self, damage):
        super().__init__()
        self.damage = damage

    def run(self, feeds, experiment):
        outcome = super().run(feeds, experiment)
        nodes = {node.name for node in self.builds[-1].model.graph.node}
        after = {"bad", "y"} if "bad" in nodes and "bad" not in feeds else set()
        tensors = {
            n: self.damage(v, experiment) if n in after else v for n, v in outcome.tensors.items()
        }
        return dataclasses.replace(outcome, tensors=tensors)


def test_the_boundary_and_the_wrong_rows_are_found_on_one_engine():
    engine = RowEngine(lambda rows, _: np.concatenate([rows[:16], -rows[16:]]))
    findings = simulate(parse(MODEL), X, engine, profiles=PROFILE)
    (finding,) = findings.findings
    assert (named(findings), finding.kind, finding.proven) == ([["bad"]], "shape", True)
    assert finding.shapes.summary.startswith("Right up to batch 16, wrong from 17.")
    assert (finding.shapes.wrong_rows, finding.shapes.profile_matters) == ((16,), False)
    assert [e.step for e in findings.experiments].count("reproduce") == 1


def test_a_fault_that_swaps_rows_needs_distinct_rows():
    findings = simulate(parse(MODEL), X, RowEngine(lambda rows, _: rows[::-1]), profiles=PROFILE)
    assert (
        named(findings) == [["bad"]]
        and "equal rows hides it" in findings.findings[0].shapes.summary
    )


def test_the_profile_is_carried_to_cut_points():
    def only_when_dynamic(rows, experiment):
        spans = [span for profile in experiment.profiles for span in profile.values()]
        return -rows if any(span.shapes[2][0] == 32 for span in spans) else rows

    (finding,) = simulate(parse(MODEL), X, RowEngine(only_when_dynamic), profiles=PROFILE).findings
    assert (finding.nodes[0].name, finding.proven, finding.shapes.profile_matters) == (
        "bad",
        True,
        True,
    )


def test_a_fault_in_the_second_profile_is_found():
    second = {"x": Span(((40, 8), (48, 8), (48, 8)))}
    engine = RowEngine(lambda rows, experiment: -rows if experiment.profile else rows)
    assert named(simulate(parse(MODEL), X, engine, profiles=(*PROFILE, second))) == [["bad"]]


def test_rows_that_influence_each_other_earn_only_a_warning():
    model = parse("g (float[n,8] x) => (float[n,8] y) { y = Softmax<axis=0>(x) }")
    findings = simulate(model, X, TamperedEngine(), profiles=PROFILE)
    assert findings.verdict == "agree" and "influence each other" in findings.warnings[0]


@pytest.mark.parametrize("name", ["tensorrt", "onnxruntime"])
def test_only_a_caller_of_tensorrt_is_told_to_set_the_shape(name):
    engine = TamperedEngine()
    engine.info = dataclasses.replace(engine.info, kind=ENGINES[name])
    findings = simulate(parse(MODEL), X, engine, profiles=PROFILE)
    for said in (findings.checklist[0], findings.checklist_in_brief):
        assert ("set_input_shape" in said) == (name == "tensorrt")


def test_an_agreement_shows_the_worst_error_of_all_inputs():
    engine = RowEngine(lambda rows, _: rows * np.float32(1 + 1e-5 * (len(rows) == 1)))
    findings = simulate(parse(MODEL), X, engine, profiles=PROFILE)
    assert findings.verdict == "agree" and findings.outputs[0].error > 5e-6


def test_a_fixed_reshape_under_a_freed_batch_is_the_models_fault(command, tmp_path):
    text = """g (float[1,8] x) => (float[] y) <int64[3] size = {1,2,4}> { a = Tanh(x)
        fixed = Reshape(a, size)  y = Neg(fixed) }"""
    onnx.save(parse(text), tmp_path / "m.onnx")
    result = command("run", "m.onnx", *ON_ORT, "--min-shapes", "x:1x8", "--max-shapes", "x:4x8")
    assert (result.status, result.finding["kind"], result.named) == (1, "model", [["fixed"]])
    assert "was freed" in result.json["notes"][0]
