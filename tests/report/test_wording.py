from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from bisect_trt.core.experiment import EngineInfo, Outcome, Status
from bisect_trt.core.findings import Attempt, Findings, Fix, Quantisation, QuantiserInfo, Reach
from bisect_trt.diagnose.classify.export import ExportDiffers
from bisect_trt.diagnose.classify.lost_digits import LostDigits
from bisect_trt.diagnose.classify.overflows import Overflows
from bisect_trt.diagnose.classify.quantisation import QuantisationLoss
from bisect_trt.diagnose.classify.race import Race
from bisect_trt.diagnose.classify.saved_file import FileFault
from bisect_trt.diagnose.classify.tactic import BadTactic
from bisect_trt.diagnose.classify.tolerance import BeyondTolerance
from bisect_trt.diagnose.classify.unsupported import Unsupported
from bisect_trt.diagnose.explain import build_only, causes, notes, reasons, verdicts
from bisect_trt.diagnose.explain.finding import finding_of
from bisect_trt.diagnose.fault import Cause
from bisect_trt.diagnose.prove import Standing
from bisect_trt.inputs.bind import Sample
from bisect_trt.report import text
from bisect_trt.report.fix_rows import fix_rows
from bisect_trt.report.terminal import as_text
from tests.simulation.harness import simulate
from tests.support import parse, swapping


@pytest.fixture(scope="module")
def fault():
    """A proven one, from which the others are made."""
    model, found = parse("g (float[8] x) => (float[8] y) { a = Sin(x)  y = Neg(a) }"), []
    feeds = {"x": np.arange(8, dtype=np.float32)}
    simulate(
        model, feeds, swapping("a", "Cos"), afterwards=lambda *run: found.extend(run[2].faults)
    )
    return found[0]


def unproven(fault):
    """Each way, with words from what it must say is missing."""
    trial, seen, cut, proof = fault.trial, fault.observation, fault.isolated, fault.proof
    lead, untested = replace(fault, proven=False), replace(proof, standing=Standing.UNTESTED)
    found = cut.observation.comparisons
    faint = {n: SimpleNamespace(**vars(c) | {"excess": 1.0}) for n, c in found.items()}
    yield replace(lead, isolated=None, cut=None), "needs the whole model"
    yield replace(lead, isolated=replace(cut, minimal=False)), "may be healthy"
    near = replace(cut, observation=replace(cut.observation, comparisons=faint))
    yield replace(lead, isolated=near), "rounding noise"
    yield replace(lead, through_mark=True), "an output that we added"
    yield replace(lead, proof=replace(untested, cured=None)), "corrected, no build runs"
    for survives in (None, False):
        yield replace(lead, proof=replace(untested, survives_right_inputs=survives)), "lie earlier"

    own = {"nodes": fault.nodes, "observation": seen}
    yield Race(trial, **own), "before any part"
    yield Race(trial, **own, needs_whole_model=True), "needs the whole model"
    refusal = Outcome(Status.BUILD_ERROR, stage="build", message="No.")
    refused = Unsupported(trial, **own, outcome=refusal, places=(), about=fault.about)
    yield refused, "rest of the model"
    yield replace(refused, in_model="right_values_cure"), "values that we fed"

    cause = Cause("overflow", 0, 1e5, np.dtype(np.float16))
    overflows = Overflows(trial, **own, cause=cause, causes=(cause, cause))
    yield overflows, "does not err as the engine"
    yield replace(overflows, reference_shows_it=True, more_is_wrong=True), "still wrong"
    yield LostDigits(trial, **own, cause=Cause("cancellation", 0, 40)), "in FP32 by itself"
    yield LostDigits(trial, cause=Cause("drift", 0)), "too evenly"
    yield BeyondTolerance(trial, by_rounding=True), "none was built alone"
    yield FileFault(trial, observation=seen), "what in the file"
    yield ExportDiffers(trial, observation=seen), "rounding noise"
    yield QuantisationLoss(trial, cost=Quantisation(0.3, 1, 1, simulated=True)), "only simulated"

    builds = SimpleNamespace(observed=seen, users_cache=True, rate=None, right=1)
    tactic = BadTactic(trial, **own, builds=builds)
    yield tactic, "no layer was shown"
    yield replace(tactic, refused=True), "good cache"
    yield replace(tactic, proof=untested), "shows a cure"
    yield replace(tactic, proof=proof), "rounding noise"


def test_every_unproven_finding_first_says_what_is_missing(fault):
    assert all(item.holds for item in finding_of(fault).evidence)
    for each, words in unproven(fault):
        shown = as_text(Findings("diverge", (finding_of(each),))).splitlines()
        (first,) = (line for line in shown if line.startswith("Proof"))
        assert first.startswith("Proof    no  ") and words in first, first


def test_a_lead_in_one_line_owns_up_too(fault):
    lead = finding_of(replace(fault, proven=False, through_mark=True))
    assert "not proven: another fault covers" in as_text(Findings("diverge", (lead,) * 5))


def test_one_of_a_thing_is_singular(fault):
    lead = replace(finding_of(fault), proven=False)
    assert verdicts.of_findings([lead, lead]) == "Found 2 separate faults, none of them proven."
    assert notes.wrong_samples([Sample("a", {})], 2) == "1 of 2 samples is wrong: a."
    assert (
        notes.more_wrong_stretches(["t"])
        == "Not followed up: the engine gets 1 more tensor wrong when marked as outputs: t."
    )
    said = causes.message(fault.trial, Cause("amplification", 0, 40))
    assert said == "a makes its inputs' rounding errors 40 times larger"


def test_an_attempt_is_told_by_how_it_differs_from_the_one_before():
    plans = ("cast a; pad b", "cast a; pad b; split c", "cast a; fold d", "cast a", "pad b")
    fix = Fix("not fixed", "", attempts=tuple(Attempt(plan, "wrong") for plan in plans))
    assert dict(fix_rows(fix, Findings("diverge")))["Tried"] == [
        "cast a; pad b: wrong",
        "as above, and also split c: wrong",
        "as above, but instead fold d: wrong",
        "as above, but do not fold d: wrong",
        "pad b: wrong",
    ]


def test_the_reach_of_an_agreement_needs_no_glossary():
    assert text.reach(Reach(7.8e-5, 0.01, 2.12, 9, 1)) == (
        "An error of under 0.0078% in one node could have been missed "
        "(1% where rounding is worst). "
        "A bug that vanishes when more tensors are made outputs "
        "would be noticed only if it changed a result by 212% or more. "
        "Compared in 1 run."
    )


def test_a_node_comes_after_its_module_and_without_default_attributes():
    model = parse("""g (float[1,1,4] x) => (float[] y) {
        a = MaxPool<kernel_shape=[2], strides=[1], pads=[0,1], ceil_mode=0, auto_pad="NOTSET">(x)
        y = Neg(a) }""")
    scopes = {"name_scopes": "['', 'head.pool', 'a']", "class_hierarchy": "['Net', 'Pool', 'op']"}
    for key, value in scopes.items():
        model.graph.node[0].metadata_props.add(key=f"pkg.torch.onnx.{key}", value=value)
    feeds = {"x": np.array([[[1, 5, 2, 9]]], np.float32)}
    found = simulate(model, feeds, swapping("a", "AveragePool"))
    assert found.summary.startswith("In head.pool: a is wrong")
    shown = "Module   head.pool (Pool)\nNode     a  MaxPool kernel_shape=[2] pads=[0, 1]\n"
    assert shown in as_text(found) and len(found.findings[0].nodes[0].attributes) == 5


def test_a_build_that_cannot_run_points_to_build_only():
    assert "--build-only" in reasons.only_built(EngineInfo("rtx", cannot_run="no GPU"))[1]


def test_a_clamped_constant_is_not_given_a_sign(fault):
    cause = Cause("clamped constant", 0, 3.4e38, dtype=np.dtype(np.float16))
    assert "a constant of magnitude 3.4e+38" in causes.message(fault.trial, cause)


def test_a_build_at_one_shape_names_the_inputs_that_lack_a_profile():
    inputs = parse("g (float[n] x, float[m] k) => (float[] y) { y = Add(x, k) }").graph.input
    said = build_only.at_one_shape({each.name: each for each in inputs}, {"k": (3,)})
    assert "free dimensions of k, so the model was built only for m=3." in said


def test_the_quantisers_left_out_of_a_ranking_are_counted_once():
    culprit = QuantiserInfo("q", "t", "weight", "int8", "tensor", 0.1, True, cause="clipping")
    ranking = (culprit,) * 6 + (replace(culprit, culprit=False, cause=""),) * 4
    found = Findings("diverge", quantisation=Quantisation(0.5, 1, 10, ranking=ranking))
    assert "and 7 more, under `quantisation.ranking`" in as_text(found)
