"""`--fp16 --build-only` with samples is a gate that needs no GPU."""

import numpy as np
import pytest

import bisect_trt
from tests.conversion.test_safe import NORMALISED, PADDED, SQUARES, X
from tests.support import named, parse, run_on_ort


class NeverRun:
    def build(self, model):
        return pytest.fail


def gate(text, samples, **flags):
    flags = {"candidate": NeverRun(), "fp16": True, "build_only": True, **flags}
    return bisect_trt.run(parse(text), samples, **flags)


def test_an_overflow_in_any_sample_fails_it():
    result = gate(SQUARES, [X, -X, 300 * X])
    assert (result.exit_status, named(result)) == (1, [["square"]])
    assert result.findings[0].proven and result.summary.startswith("On sample 3, square reaches")


def test_an_epsilon_that_a_sample_needs_fails_it():
    result = gate(NORMALISED, [X, PADDED])
    assert (result.exit_status, named(result)) == (1, [["floor"]])


def test_samples_that_fit_pass_and_little_room_is_a_warning():
    fits = gate(SQUARES, [X, -X])
    assert (fits.exit_status, fits.warnings) == (0, ()) and "on 2 samples" in fits.notes[-1]
    assert "was not looked for" in gate(SQUARES, None).notes[-1]
    near = gate(SQUARES, 60 * X)
    assert near.exit_status == 0 and "of FP16's range" in near.warnings[0]


def test_an_overflow_that_changes_no_output_passes():
    text = "g (float[4,8] x) => (float[4,8] y) { square = Mul(x, x)  y = Tanh(square) }"
    result = gate(text, 300 * X)
    assert result.exit_status == 0 and "square reaches" in result.warnings[0]


def test_expected_outputs_are_checked():
    (right,) = run_on_ort(parse(SQUARES), {"x": X})
    assert gate(SQUARES, X, expected=right).exit_status == 0
    wrong = gate(SQUARES, X, expected=right * np.float32(1.01))
    assert (wrong.exit_status, wrong.findings[0].kind) == (1, "export")
