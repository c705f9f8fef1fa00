import dataclasses

import numpy as np
import onnx
import pytest

from bisect_trt.quantisation.loss import Limit
from bisect_trt.quantisation.repair import recovery_of, repairs
from fixtures.quantised import quantise
from tests.fix.engines import refusing
from tests.quantisation.support import chain, diagnosed, error_between, study_of
from tests.support import TamperedEngine


def column(weights):
    weights[2][:, 5] *= 30


def outlier(weights):
    weights[0][:, 5] *= 100
    weights[1][5] /= 100


@pytest.mark.parametrize(
    ("change", "options", "expected"),
    [
        (lambda _: None, {"factors": {"first": 0.1}}, (("first_q",), False, ())),
        (column, {"per_channel": False}, ((), True, ())),
        (outlier, {}, ((), False, ("second",))),
    ],
    ids=["a scale", "scales per channel", "float"],
)
def test_the_cheapest_remedy_that_meets_the_limit_is_written(tmp_path, change, options, expected):
    original, samples = chain(change)
    model, path = quantise(original, samples, **options), tmp_path / "fixed.onnx"
    fix = diagnosed(model, original, samples[:4], Limit(0.04), fix=path).fix
    kept = fix.recovery
    assert (kept.rescaled, bool(kept.per_channel), kept.float_layers) == expected
    assert fix.status == "fixed" and fix.before[0].error > 0.04 >= fix.after[0].error
    assert error_between(onnx.load(path), original, samples[4:]) < 0.04
    assert "With only 2 samples held out" in fix.next_step


def test_samples_that_judge_a_plan_had_no_part_in_it(tmp_path):
    original, samples = chain(count=8)
    model = quantise(original, samples, factors={"first": 0.1})

    def first_plan(given):
        repair = next(repairs(study_of(tmp_path, model, original, given, 0.05)))
        return [grid.scale.tolist() for grid in repair.plan.values()], repair

    scales, repair = first_plan(samples)
    assert sorted([*repair.chosen_on, *repair.held_out]) == list(range(8)) and repair.held_out
    others = [{"x": -s["x"]} if n in repair.held_out else s for n, s in enumerate(samples)]
    assert first_plan(others)[0] == scales


def test_a_scale_that_clips_the_held_out_samples_is_not_kept(tmp_path):
    original, samples = chain(count=8)
    samples = [{"x": sample["x"] * (3 if n % 2 else 1)} for n, sample in enumerate(samples)]
    study = study_of(
        tmp_path, quantise(original, samples, factors={"first": 0.02}), original, samples, 0.06
    )
    recovery = recovery_of(study, next(repairs(study)))
    assert (recovery.layers_left, recovery.held_out) == (3, 2) and recovery.held_out_error < 0.06


def test_nothing_is_written_if_the_engine_stays_past_the_limit(tmp_path):
    class Coarse(TamperedEngine):
        info = dataclasses.replace(TamperedEngine.info, float32_bits=3)

        def run(self, feeds, experiment):
            outcome = super().run(feeds, experiment)
            tensors = {n: v * np.float32(1.08) for n, v in outcome.tensors.items()}
            return dataclasses.replace(outcome, tensors=tensors)

    original, samples = chain(count=2)
    model, path = quantise(original, samples, factors={"first": 0.1}), tmp_path / "fixed.onnx"
    fix = diagnosed(model, original, samples, Limit(0.05), Coarse(), path).fix
    assert fix.status == "not fixed" and not path.exists()
    assert "on the engine, the error is 0.08" in fix.attempts[0].result


@pytest.mark.parametrize("allowed", [False, True])
def test_with_no_gpu_a_model_is_written_only_if_that_is_allowed(tmp_path, allowed):
    class OnlyBuilds(TamperedEngine):
        info = dataclasses.replace(TamperedEngine.info, cannot_run="no GPU")

    original, samples = chain(count=2)
    model, path = quantise(original, samples, factors={"first": 0.1}), tmp_path / "fixed.onnx"
    found = diagnosed(model, original, samples, Limit(0.05), OnlyBuilds(), path, allowed)
    assert (found.verdict, found.fix.status, path.exists()) == ("diverge", "unverified", allowed)
    assert "no GPU" in found.warnings[-1]


def test_a_node_that_the_engine_refuses_is_rewritten_in_the_same_fix(tmp_path):
    original, samples = chain(count=2)
    last = original.graph.node[-1]
    original.graph.node.add(op_type="Softmax", input=["scores"], output=last.output, name="soft")
    original.graph.node[-2].output[0] = "scores"
    model, path = quantise(original, samples, factors={"first": 0.1}), tmp_path / "fixed.onnx"
    fix = diagnosed(model, original, samples, Limit(0.08), refusing("Softmax"), path).fix
    assert fix.status == "fixed" and "first_q" in fix.changes[0] and "soft" in fix.changes[-1]
    assert error_between(onnx.load(path), original, samples) <= 0.08


def test_a_model_within_the_limit_needs_no_fix(tmp_path):
    original, samples = chain(count=2)
    found = diagnosed(
        quantise(original, samples), original, samples, Limit(0.1), fix=tmp_path / "f"
    )
    assert (found.verdict, found.fix.status) == ("agree", "not needed")


def test_layers_that_a_remedy_takes_out_of_quantisation_are_not_counted_as_left(tmp_path):
    original, samples = chain(count=2)
    model, engine = quantise(original, samples, factors={"first": 0.1}), refusing("QuantizeLinear")
    fix = diagnosed(model, original, samples, Limit(0.05), engine, tmp_path / "fixed.onnx").fix
    assert (fix.status, fix.recovery.layers_left) == ("fixed", 0)
