"""Working in chunks gives what working on the whole would, without its temporaries."""

import tracemalloc

import numpy as np
import pytest

from bisect_trt.numerics import ranking
from bisect_trt.numerics.compare import Tolerance, compare
from bisect_trt.numerics.distance import Scale
from bisect_trt.numerics.envelope import summarise
from bisect_trt.numerics.parts import TensorParts
from bisect_trt.numerics.symptom import Match, WrongTensor


@pytest.mark.parametrize("shape", [(3, 70_001), (70_001, 3), (2, 1, 3, 200, 400), (5, 1)])
def test_parts_are_measured_across_the_edges_of_blocks(shape):
    values = np.random.default_rng(0).standard_normal(shape, np.float32)
    values.flat[1:1000:7] = 0
    parts = TensorParts(values, Scale(1.0), None)
    axes = [a for a, size in enumerate(shape) if 1 < size <= max(128, values.size // 4)]
    for axis, sizes in zip(axes, parts.by_axis(parts.sizes), strict=True):
        rows = np.moveaxis(values, axis, 0).reshape(shape[axis], -1).astype(np.float64)
        whole = np.sqrt((rows**2).sum(1) / np.maximum(np.count_nonzero(rows, 1), 1))
        np.testing.assert_allclose(sizes, whole, rtol=1e-4)


@pytest.mark.parametrize("filled", [slice(None), slice(9)], ids=["dense", "sparse"])
def test_judging_a_tensor_takes_less_memory_than_a_copy_of_it(filled):
    right = np.zeros((16, 512, 512), np.float32)
    right.reshape(-1)[filled] = 1.5
    near, wrong, other = right * 1.00001, right * 2, right * 2.001
    tracemalloc.start()
    try:
        envelope = summarise(right, [near], [])
        assert compare(right, near, 14, envelope).right and Tolerance(1e-3)("y", right, near)
        found = compare(right, wrong, 14, envelope)
        assert WrongTensor(right, wrong, found).match(other, found) is Match.SAME
        assert tracemalloc.get_traced_memory()[1] < right.nbytes / 2
    finally:
        tracemalloc.stop()


def test_batches_that_are_skipped_are_those_that_pairing_leaves_alone():
    rng = np.random.default_rng(0)
    expected = np.sort(rng.standard_normal((200, 5, 1)).round(2), 1)
    got = np.sort(expected + 0.02 * rng.standard_normal(expected.shape), 1)
    got[::9] = got[::9, ::-1]
    skipped = np.flatnonzero(ranking._in_place(expected, got))
    assert 100 < len(skipped) < 180
    for batch in skipped:
        partners, strange = ranking._pair(expected[batch], got[batch], np.ones(5, bool), np.inf)
        assert partners.tolist() == [0, 1, 2, 3, 4] and not strange.any()
