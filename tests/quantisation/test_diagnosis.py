import dataclasses

import numpy as np
import pytest

from bisect_trt.quantisation.blame import blame, measure, worst
from bisect_trt.quantisation.loss import Limit
from bisect_trt.report.html.page import render
from bisect_trt.report.terminal import as_text
from fixtures.builder import Builder
from fixtures.quantised import quantise
from tests.fix.engines import refusing
from tests.quantisation.support import chain, diagnosed, draws, finished, study_of
from tests.report.test_html import Page
from tests.support import named, parse, swapping

CLIPS = {"first": 0.1}


def culprits(folder, model, original, samples, limit=0.05):
    study = study_of(folder, model, original, samples, limit)
    return [each for each in blame(study, measure(study)).ranking if each.culprit]


def outlier(weights):
    weights[0][:, 5] *= 100
    weights[1][5] /= 100


def spread(weights):
    weights[2] *= np.where(np.arange(64) % 8, 1, 12)


@pytest.mark.parametrize(
    ("change", "factors", "name", "cause"),
    [
        (lambda _: None, CLIPS, "first_q", "clipping"),
        (lambda _: None, {"second": 40}, "second_q", "coarse steps"),
        (outlier, {}, "first_q", "outlier channel"),
    ],
)
def test_a_culprit_is_named_with_its_cause(tmp_path, change, factors, name, cause):
    original, samples = chain(change)
    found = culprits(tmp_path, quantise(original, samples, factors=factors), original, samples, 0.2)
    assert (found[0].name, found[0].cause) == (name, cause)
    assert found[0].channel == (5 if change is outlier else None)


def test_one_scale_for_unlike_channels_is_told_from_an_outlier(tmp_path):
    original, samples = chain(spread)
    model = quantise(original, samples, per_channel=False)
    study = study_of(tmp_path, model, original, samples)
    first = worst(study, measure(study)).ranking[0]
    assert (first.name, first.cause, first.culprit) == ("third_weight_q", "unlike channels", False)


def test_a_large_local_error_that_never_reaches_the_output_is_not_blamed(tmp_path):
    b = Builder()
    x = b.input("x", (16, 64))
    faint = b.op("MatMul", b.op("Neg", x, name="faint"), b.random(64, 64, scale=1e-4))
    strong = b.op("MatMul", b.op("Abs", x, name="strong"), b.random(64, 64))
    original, samples = finished(b, b.op("Add", faint, strong)), draws(b, 16, 64)
    model = quantise(original, samples, factors={"faint": 0.01, "strong": 15})
    assert [each.name for each in culprits(tmp_path, model, original, samples)] == ["strong_q"]


def test_an_engine_fault_in_a_quantised_model_is_told_from_the_loss():
    b = Builder()
    hidden = b.op("MatMul", b.input("x", (16, 64)), b.random(64, 64, scale=0.1), name="first")
    result = b.op("Neg", b.op("MatMul", hidden, b.random(64, 64)), name="flip")
    original, samples = finished(b, result), draws(b, 16, 64, count=2)
    model, healthy = quantise(original, samples, factors=CLIPS), quantise(original, samples)
    both = diagnosed(model, original, samples, Limit(0.05), swapping("flip", "Identity"))
    assert named(both) == [["first_q"], ["flip"]]
    assert [finding.kind for finding in both.findings] == ["precision", "operator"]
    only = diagnosed(healthy, original, samples, Limit(0.05), swapping("flip", "Identity"))
    assert named(only) == [["flip"]] and only.quantisation.acceptable
    assert only.quantisation.engine_error == pytest.approx(2)


def test_with_no_flag_the_loss_is_told_and_the_verdict_stands():
    original, samples = chain(count=2)
    found = diagnosed(quantise(original, samples, factors=CLIPS), None, samples, None)
    cost = found.quantisation
    assert (found.verdict, cost.acceptable, cost.against) == ("agree", None, "float activations")
    assert cost.error > 0.3 and "weights is not counted" in as_text(found)


def test_a_weight_with_too_few_scales_is_the_models_fault_and_no_crash():
    model = parse("""g (float[4,3] x) => (float[4,3] y)
        <int8[3] w = {1, 2, 3}, float[2] s = {0.5, 0.1}, float t = {0.1}> {
            d = DequantizeLinear<axis=0>(w, s)
            q = QuantizeLinear(x, t)  e = DequantizeLinear(q, t)  y = Add(e, d) }""")
    found = diagnosed(model, None, [{"x": np.ones((4, 3), np.float32)}], None)
    assert named(found) == [["d"]] and "was not measured" in found.notes[-1]


def test_a_judge_stands_in_for_the_limit():
    def close(name, expected, actual):
        return np.abs(actual - expected).max() < 0.3

    original, samples = chain(count=2)
    model = quantise(original, samples, factors=CLIPS)
    found = diagnosed(model, original, samples, Limit(judge=close))
    assert named(found) == [["first_q"]] and "your judge refuses 2" in found.summary


def test_no_quantiser_is_blamed_for_a_float_model_of_another_network():
    original, samples = chain(count=2)
    other = chain(lambda weights: np.negative(weights[1], out=weights[1]))[0]
    found = diagnosed(quantise(original, samples), other, samples, Limit(0.05))
    assert (found.verdict, found.findings) == ("inconclusive", ())
    assert "--float-model" in found.next_step


def test_a_model_that_the_engine_refuses_still_has_its_loss_explained():
    original, samples = chain(count=2)
    model = quantise(original, samples, factors=CLIPS)
    found = diagnosed(model, original, samples, Limit(0.05), refusing("MatMul"))
    assert found.verdict == "fails" and ["first_q"] in named(found)
    assert found.quantisation.engine_error is None


def test_the_page_draws_all_three_pictures_and_names_stay_text():
    original, samples = chain(count=2)
    model = quantise(original, samples, factors=CLIPS)
    next(n for n in model.graph.node if n.name == "first_q").name = "<script>\x1b[2J"
    next(n for n in model.graph.node if n.name == "second").name = "/body/block.1/MatMul"
    found = diagnosed(model, original, samples, Limit(0.05))
    page, text = render(found), as_text(found)
    tags = [name for name, _ in Page(page).tags]
    assert tags.count("svg") == 3 and "script" not in tags and "\x1b" not in page + text
    assert "In body.block.1, " in text
    endless = dataclasses.replace(found.quantisation.curve[0], error=None)
    cost = dataclasses.replace(found.quantisation, error=None, curve=(endless, endless))
    assert "NaN/inf" in render(dataclasses.replace(found, quantisation=cost))
