"""Faults that hide behind rounding, and rounding that looks like a fault."""

import itertools
import json
import time

import jsonschema
import numpy as np
import pytest
from onnx import numpy_helper

import bisect_trt
from bisect_trt.core.findings import to_json
from bisect_trt.engines.custom import CustomEngine
from bisect_trt.fix.repair import repair
from bisect_trt.numerics.compare import Tolerance
from bisect_trt.report.terminal import as_text
from tests.simulation.harness import simulate
from tests.simulation.hiding import (
    BESIDE,
    BOXES,
    HIDDEN,
    KINDS,
    TOP,
    case,
    deep,
    diagnose,
    only,
)
from tests.simulation.rounding import RoundingEngine
from tests.support import ROOT, named, parse, session_of


def proven(findings):
    assert all(finding.proven for finding in findings.findings), findings
    return [[n.name for n in finding.nodes if not n.supporting] for finding in findings.findings]


@pytest.mark.parametrize("kind", KINDS)
def test_a_fault_that_rounding_or_a_tie_could_hide_is_proven(kind):
    body, node, factor = KINDS[kind]
    assert proven(diagnose(case(body), {node: factor})) == [[node]]


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("body", dict.fromkeys(body for body, *_ in KINDS.values()), ids=len)
def test_the_same_models_agree_when_healthy(body, seed):
    findings = diagnose(case(body, seed))
    assert (findings.verdict, [text for text in findings.warnings if "wrong" in text]) == (
        "agree",
        [],
    )


def test_rows_that_only_swap_are_no_error_and_need_no_fix(tmp_path):
    model, feeds = case(TOP.replace("scores, k", "scores, many"), rows=2000)
    exact, rounded = (
        session_of(model).run(None, feeds)[0],
        RoundingEngine().build(model)(feeds)["y"],
    )
    assert np.abs(exact - rounded).max() > 0.1
    findings = diagnose((model, feeds), afterwards=lambda *run: repair(tmp_path / "out.onnx", *run))
    assert findings.outputs[0].error < 1e-3 and findings.fix.status == "not needed"


def test_rows_in_an_order_that_no_tie_explains_are_wrong():
    class Ascending(RoundingEngine):
        def build(self, model):
            run = super().build(model)
            makes = any(node.op_type == "TopK" for node in model.graph.node)
            return lambda feeds: {
                name: value[::-1] if makes and name in ("y", "top", "picks") else value
                for name, value in run(feeds).items()
            }

    assert named(simulate(*case(TOP), CustomEngine(Ascending()))) == [["top"]]


@pytest.mark.parametrize("fill", [-100.0, -1e4, -3e38])
@pytest.mark.parametrize("how", ["Where(keep, v, fill)", "Add(v, mask)"])
def test_a_fill_of_any_size_and_share_hides_nothing(fill, how):
    keep = np.arange(32) == 7
    weights = {"keep": keep, "fill": np.float32(fill), "mask": np.float32(~keep * fill)}
    model = case(f"v = MatMul(x, w32x32)  y = {how}", **weights)
    assert proven(diagnose(model, {"v": 1.05})) == [["v"]]
    assert diagnose(model).verdict == "agree"


CANCELS = "big = Add({0}, pixels)  p = MatMul(big, w32x32)  {1} = Identity(p)"
BODIES = {
    "If": f"""c = Greater(pixels, zero)  y = If<
        then_branch = yes () => (float[600,32] t) {{ {CANCELS.format("x", "t")} }},
        else_branch = no () => (float[600,32] e) {{ e = Identity(x) }}>(c)""",
    "Loop": f"""y = Loop<body = turn (int64 i, bool go, float[600,32] s)
        => (bool on, float[600,32] t) {{ on = Identity(go)
        {CANCELS.format("s", "t")} }}>(turns, , x)""",
    "Scan": f"""y = Scan<num_scan_inputs = 1, body = each (float[32] s) => (float[32] t)
        {{ {CANCELS.format("s", "t")} }}>(x)""",
}


@pytest.mark.parametrize("holder", BODIES)
def test_rounding_inside_a_body_is_no_fault(holder):
    weight = np.random.default_rng(1).standard_normal((32, 32)) / 6
    model = case(BODIES[holder], w32x32=(weight - weight.mean(0)).astype(np.float32))
    assert diagnose(model).verdict != "diverge"
    assert diagnose(model).outputs[0].error > 0.05


def test_a_large_weight_rounds_too():
    rng = np.random.default_rng(0)
    weight = rng.standard_normal((4096, 257))
    model = parse("g (float[8,4096] x) => (y) { y = MatMul(x, w) }")
    model.graph.initializer.append(
        numpy_helper.from_array(np.float32(weight - weight.mean(0)), "w")
    )
    findings = diagnose((model, {"x": rng.integers(200, 204, (8, 4096)).astype(np.float32)}))
    assert findings.verdict == "agree" and findings.outputs[0].error > 0.02


def test_a_wrong_stretch_that_moves_no_output_is_a_finding_that_is_not_proven():
    findings = diagnose(
        case(deep()), {"v9": only((5, 5), (600, 32), 1.02), "t3": only(0, 32, 1.01)}
    )
    assert findings.verdict == "diverge" and not any(each.proven for each in findings.findings)
    assert any(each.summary.startswith("Built alone, t3 is wrong") for each in findings.findings)


@pytest.mark.parametrize(
    ("drift", "factor"), [(1e-4, 1.003), (1.5e-4, 1.006)], ids=["held strictly", "just wrong"]
)
def test_a_symptom_that_is_hardly_above_rounding_acquits_no_node(drift, factor):
    """Every sum errs a little in one direction, as on an engine that truncates."""
    faults = {f"x{block}": 1 + drift for block in range(1, 12)} | {"t11": factor}
    findings = diagnose(case(deep(12), rows=64), faults)
    (finding,) = findings.findings
    assert finding.summary.startswith("Built alone, t11 is wrong") and not finding.proven


def test_a_wrong_stretch_is_told_of_when_the_search_names_no_node():
    class OnlyWhole(RoundingEngine):
        def build(self, built):
            whole = len(built.graph.node) == len(model.graph.node)
            return RoundingEngine({"v3": (1.012, 0)} if whole else {}).build(built)

    model, feeds = case(deep(12), rows=64)
    findings = simulate(model, feeds, CustomEngine(OnlyWhole()))
    assert (findings.verdict, findings.findings) == ("inconclusive", ())
    assert "the engine gets x4 wrong" in findings.summary and "v3" in findings.summary


def test_a_fault_that_only_the_stretches_show_is_not_called_fixed(tmp_path):
    output = tmp_path / "out.onnx"
    findings = diagnose(case(deep(8)), {"v3": 1.015}, afterwards=lambda *run: repair(output, *run))
    assert proven(findings) == [["v3"]] and findings.fix.status == "not fixed"


def magnifying():
    weight = np.random.default_rng(1).standard_normal((32, 32)) / 6
    body = f"{HIDDEN} {CANCELS.format('h', 'g')}  b = Tanh(g)  y = MatMul(b, w32x10)"
    body = body.replace("pixels", "hundred")
    return case(body, w32x32=(weight - weight.mean(0)).astype(np.float32))


def test_a_wrong_stretch_beside_an_output_that_is_far_off_is_no_agreement():
    findings = diagnose(magnifying(), {"y": 1.02})
    assert findings.verdict == "diverge" and findings.summary.startswith("Built alone, y is wrong")


def test_a_large_error_of_rounding_is_traced_to_where_it_grows():
    findings = diagnose(magnifying())
    assert findings.verdict == "agree"
    assert any("so the error is rounding. It grows most at b," in note for note in findings.notes)


def test_a_candidate_that_states_its_bits_may_round_every_result_to_them():
    stated = type("Stated", (RoundingEngine,), {"float32_bits": 7})({"v9": (1.015, 0)})
    findings = simulate(*case(deep()), CustomEngine(stated))
    assert (findings.verdict, findings.warnings) == ("agree", ())


def test_a_candidate_may_state_that_it_keeps_every_bit():
    engine = RoundingEngine({"h": (2, 0)})
    engine.float32_bits = 23
    model, feeds = case("h = Tanh(x)  y = Exp(h)")
    assert proven(simulate(model, feeds, CustomEngine(engine))) == [["h"]]


def test_a_missed_tolerance_names_the_node():
    findings = diagnose(case(BESIDE), {"scores": 0.9}, judge=Tolerance(1e-4, 0.01))
    assert proven(findings) == [["scores"]]


@pytest.mark.parametrize(("atol", "cause"), [(1e-6, "rounding"), (None, "tolerance")])
def test_rounding_is_blamed_only_if_the_rounded_reference_misses_too(atol, cause):
    model, feeds = case(deep(3))
    given = RoundingEngine().build(model)(feeds)["y"]
    judge = Tolerance(atol) if atol else lambda name, right, got: not np.array_equal(got, given)
    findings = diagnose((model, feeds), judge=judge)
    (finding,) = findings.findings
    assert (findings.verdict, finding.cause) == ("diverge", cause)
    assert ("rounding alone would" in finding.summary) == (cause == "rounding")
    assert [row.state for row in (*findings.outputs, *finding.output_errors)] == ["values"] * 2


@pytest.mark.parametrize(
    ("body", "stretches"), [("y = MatMul(x, w32x4)", False), (deep(), True)], ids=["flat", "deep"]
)
def test_an_agree_states_its_reach_and_a_fault_of_that_size_is_seen(body, stretches):
    findings = diagnose(case(body))
    reach, schema = findings.reach, ROOT / "bisect_trt" / "findings.schema.json"
    jsonschema.validate(json.loads(to_json(findings)), json.loads(schema.read_text()))
    assert (reach.stretches > 0, findings.cost.builds) == (stretches, 1 + stretches)
    assert (
        reach.error <= 0.01 and reach.runs >= 16 and "could have been missed" in as_text(findings)
    )
    faulty = diagnose(case(body), {"u7" if stretches else "y": 1 + 1.5 * reach.worst})
    assert faulty.findings or "the engine gets t7 wrong" in faulty.summary


class Racing(RoundingEngine):
    """Its node `b` is wrong in one run of 100, and never after a pause."""

    def build(self, model):
        right, wrong = super().build(model), RoundingEngine({"b": (1.5, 0)}).build(model)
        state = {"runs": 0, "end": 0.0}

        def run(feeds):
            state["runs"] += time.perf_counter() - state["end"] < 0.002
            result = (wrong if state["runs"] % 100 == 99 else right)(feeds)
            state["end"] = time.perf_counter()
            return result

        return run


def test_a_rare_race_shows_in_runs_back_to_back(monkeypatch):
    monkeypatch.setattr("bisect_trt.thresholds.REPEAT_SECONDS", 0.3)
    model, feeds = case(f"{HIDDEN} {BOXES}", rows=2, outputs="boxes")
    (finding,) = bisect_trt.run(model, feeds, candidate=Racing()).findings
    assert (finding.kind, [node.name for node in finding.nodes]) == ("nondeterministic", ["b"])
    assert finding.rate.low < 0.01 < finding.rate.high


class Uneven(RoundingEngine):
    """A race between `u5` and `t5` that is mostly too mild for the envelope."""

    def build(self, model):
        reads = {name for node in model.graph.node for name in node.input}
        fused = "u5" in reads and "u5" in {node.name for node in model.graph.node}
        fused = fused and "u5" not in {value.name for value in model.graph.output}
        sizes = [1, 1, 1, 1, 1.1, 1, 1.05] if fused else [1]
        runs = itertools.cycle([RoundingEngine({"t5": (size, 0)}).build(model) for size in sizes])
        return lambda feeds: next(runs)(feeds)


def test_a_race_whose_size_varies_is_proven():
    findings = simulate(*case(deep(14), rows=16), CustomEngine(Uneven()))
    assert proven(findings) == [["u5", "t5"]] and findings.findings[0].hidden_by == ("u5",)


def test_a_faint_fault_that_needs_the_whole_model_is_not_laid_on_the_last_node():
    model, feeds = case(deep(), rows=64)

    class OnlyWhole(RoundingEngine):
        def build(self, built):
            whole = len(built.graph.node) == len(model.graph.node)
            return RoundingEngine({"v9": (1.015, 0)} if whole else {}).build(built)

    findings = simulate(model, feeds, CustomEngine(OnlyWhole()))
    assert not findings.findings
    assert findings.verdict == "inconclusive" or "x10 is off" in " ".join(findings.warnings)
