"""`--max-error` and `--float-model`, for FP16 and BF16."""

from pathlib import Path

import numpy as np
import pytest

import bisect_trt
from bisect_trt.conversion.request import ConversionRequest
from bisect_trt.errors import InputError
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.compare import Tolerance
from bisect_trt.quantisation.loss import Limit
from tests.conversion.support import Typed, converted, error_on, model_of, normal
from tests.conversion.test_safe import NORMALISED, PADDED, X
from tests.simulation.plain_fp16 import converted as plainly_converted
from tests.support import ON_ORT, named, parse

LONG_SUM = model_of(
    """g (float[16,2048] x) => (float[16,16] y) {
    long = MatMul(x, w)  bent = Relu(long)  y = MatMul(bent, v) }""",
    w=normal(2048, 16, scale=0.02),
    v=normal(16, 16, seed=1),
)
LONG_SAMPLES = [{"x": normal(16, 2048, seed=seed)} for seed in range(2, 6)]
# The offset takes most of the digits of one tensor.
OFFSET = parse(
    """g (float[16,32] x) => (float[16,32] y) <float offset = {40}> {
    a = Tanh(x)  b = Erf(a)  up = Add(b, offset)  down = Sub(up, offset)  c = Atan(down)
    y = Tanh(c) }"""
)
SAMPLES = [{"x": normal(16, 32, seed=seed)} for seed in range(4)]


def within(error):
    return ConversionRequest(limit=Limit(error))


def test_fp32_sums_are_chosen_where_they_suffice(tmp_path):
    found, written = converted(tmp_path, LONG_SUM, LONG_SAMPLES, conversion=within(1e-3))
    assert [(g.reason, g.nodes, g.how) for g in found.fix.float32_groups] == [
        ("limit", ("long",), "sums")
    ]
    assert error_on({"x": normal(16, 2048, seed=9)}, LONG_SUM, written) < 1e-3
    assert (found.fix.conversion.held_out, named(found)) == (2, [["long"]])


def test_the_simulated_error_of_a_sum_in_fp16_is_near_the_real_one():
    result = bisect_trt.run(LONG_SUM, LONG_SAMPLES, candidate=Typed(), fp16=True, max_error=0.01)
    real = error_on(LONG_SAMPLES[0], LONG_SUM, plainly_converted(LONG_SUM))
    assert result.verdict == "agree" and result.conversion.simulated
    assert result.conversion.outputs[0].error == pytest.approx(real, rel=0.3)


def test_fp32_sums_are_a_remedy_for_a_tolerance_too(tmp_path):
    found, _ = converted(tmp_path, LONG_SUM, LONG_SAMPLES[:1], judge=Tolerance(0.007, 0))
    assert found.fix.changes == ("add up long and y in FP32", "convert the rest to FP16")


@pytest.mark.parametrize(("precision", "limit"), [("fp16", 2e-3), ("bf16", 1e-2)])
def test_only_the_nodes_that_lose_the_digits_stay_in_fp32(tmp_path, precision, limit):
    asked = within(limit)
    found, written = converted(tmp_path, OFFSET, SAMPLES, precision=precision, conversion=asked)
    assert found.fix.float32_nodes == ("up", "down")
    assert error_on({"x": normal(16, 32, seed=9)}, OFFSET, written) < limit


def test_another_tools_conversion_is_graded_against_its_original():
    half = plainly_converted(OFFSET)
    result = bisect_trt.run(half, SAMPLES[0], float_model=OFFSET, candidate=Typed())
    wanted = error_on(SAMPLES[0], OFFSET, half)
    assert result.verdict == "agree" and result.conversion.headroom.tensor.startswith("up")
    assert result.conversion.outputs[0].error == pytest.approx(wanted, rel=0.05)
    strict = bisect_trt.run(half, SAMPLES, float_model=OFFSET, max_error=2e-3, candidate=Typed())
    assert (strict.verdict, named(strict)) == ("diverge", [["up", "down"]])


def test_a_conversion_that_lost_its_epsilon_is_neither_passed_nor_mended(tmp_path):
    model = parse(NORMALISED)
    asked = ConversionRequest(original=Graph(model, Path()))
    half = plainly_converted(model)
    found, written = converted(tmp_path, half, [{"x": PADDED}], precision="", conversion=asked)
    assert (found.verdict, found.fix.status, written) == ("diverge", "not fixed", None)
    assert "give that file to `bisect-trt fix` with --fp16" in found.fix.next_step


@pytest.mark.parametrize(
    ("half", "flags", "words"),
    [
        (False, {"margin": 4}, "nothing in the model has 16 bits"),
        (False, {"max_error": 0.1}, "add --fp16"),
        (False, {"max_error": 0.1, "fp16": True, "inputs": None}, "Random data"),
        (True, {"max_error": 0.1}, "Give the FP32 original"),
        (True, {"float_model": plainly_converted(parse(NORMALISED))}, "16-bit types too"),
    ],
)
def test_a_flag_that_cannot_be_honoured_is_refused(half, flags, words):
    model = plainly_converted(parse(NORMALISED)) if half else parse(NORMALISED)
    with pytest.raises(InputError) as error:
        bisect_trt.run(model, **{"inputs": X, "candidate": Typed(), **flags})
    assert words in f"{error.value.problem} {error.value.next_step}"


def test_a_limit_that_saved_findings_never_had_is_met_too(command, tmp_path):
    for name, model in {"float": OFFSET, "half": plainly_converted(OFFSET)}.items():
        (tmp_path / f"{name}.onnx").write_bytes(model.SerializeToString())
    np.savez(tmp_path / "x.npz", **SAMPLES[0])
    assert command("run", "half.onnx", "-i", "x.npz", *ON_ORT, "--json", "a.json").status == 0
    flags = ("--float-model", "float.onnx", "--max-error", 2e-3, "--json", "b.json")
    assert "keep up and down in FP32" in command("fix", "a.json", *flags, "-o", "f.onnx").text
