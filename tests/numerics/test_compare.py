import numpy as np
import pytest

from bisect_trt.numerics.compare import State, compare
from bisect_trt.numerics.envelope import summarise
from bisect_trt.numerics.rounding import convert, round_mantissa, through
from bisect_trt.numerics.symptom import error_signature

VALUES = np.random.default_rng(0).standard_normal(1_200_000).astype(np.float32)


@pytest.mark.parametrize(
    ("reference", "actual", "state"),
    [
        ([-np.inf, 1.0, np.nan], [-np.inf, 1.0, np.nan], State.RIGHT),
        ([-np.inf, 1.0], [np.inf, 1.0], State.NON_FINITE),
        ([np.nan, 1.0], [1.0, np.nan], State.NON_FINITE),
        ([200000], [200001], State.VALUES),
        ([2**62], [2**62 + 1], State.VALUES),
        ([True, False], [True, True], State.VALUES),
        ([1.0, 2.0], [[1.0, 2.0]], State.SHAPE),
        ([], [], State.RIGHT),
        ([0.0], [0.0], State.RIGHT),
        ([np.nan], [1.0], State.UNJUDGED),
        ([-3e38, 1.0, 2.0], [-3e38, 1.0, 2.5], State.VALUES),
    ],
)
def test_comparison(reference, actual, state):
    assert compare(np.array(reference), np.array(actual), bits=10).state is state


def test_one_wrong_element_in_a_million_is_a_fault_and_rounding_is_not():
    envelope = summarise(VALUES, [round_mantissa(VALUES, 10, seed) for seed in range(3)], [])
    actual = VALUES.astype(np.float16)
    assert compare(VALUES, actual, 10, envelope).right
    actual[777] += 0.25
    assert compare(VALUES, actual, 10, envelope).wrong


@pytest.mark.parametrize("seed", [None, 1])
def test_rounding_leaves_exact_and_extreme_values_alone(seed):
    exact = np.array(
        [0, -0.0, 1, 0.5, 1024, np.inf, -np.inf, np.nan, np.finfo("f4").min], np.float32
    )
    assert round_mantissa(exact, 7, seed).tobytes() == exact.tobytes()
    assert np.abs(round_mantissa(VALUES, 10, seed) / VALUES - 1).max() <= 2.0**-10


def test_an_errors_signature_ignores_names_and_sizes_but_not_the_assertion():
    def signature(line, node, size):
        return error_signature(
            f"check.cpp:{line}: {node} has shape [{size}] at 0x{size[0]}f", [node]
        )

    assert signature(12, "/a/Conv", "1,8") == signature(12, "other", "4,16,2")
    assert signature(12, "/a/Conv", "1,8") != signature(13, "/a/Conv", "1,8")


def test_the_quick_way_through_fp16_is_numpys():
    rng = np.random.default_rng(0)
    values = rng.standard_normal(200_000) * 10.0 ** rng.uniform(-10, 7, 200_000)
    edges = [0, -0.0, np.inf, -np.inf, np.nan, 65504, 65519.99, 65520, 2**-25, 2049, 2051, 3e38]
    values = np.append(values, edges).astype(np.float32)
    expected = convert(values, np.float16).astype(np.float32)
    np.testing.assert_array_equal(through(values, np.dtype(np.float16)), expected)


def test_one_of_thousands_of_nearly_dead_channels_may_stray_by_chance_but_not_by_a_fault():
    """The engine rounds three times as much as the envelope's runs, which is healthy."""
    rng = np.random.default_rng(0)
    reference = np.zeros((8192, 25), np.float32)
    reference[:4096], reference[4096:, 0] = 10, 0.2

    def rounded(size):
        return np.float32(reference * (1 + size * rng.standard_normal(reference.shape)))

    envelope = summarise(reference, [rounded(1e-3) for _ in range(24)], [])
    actual = rounded(3e-3)
    assert compare(reference, actual, 10, envelope).right
    actual[5000] *= 1.04
    assert compare(reference, actual, 10, envelope).part.places == (5000,)
