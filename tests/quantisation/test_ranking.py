import math

import numpy as np
import pytest

from bisect_trt.quantisation.loss import Limit, Loss, at_worst, loss_of, pooled
from bisect_trt.quantisation.ranking import fewest


def search(effects, limit):
    """On errors that add up in squares. Returns the items to remove, and the runs it took."""
    runs = set()

    def effect(group):
        runs.add(frozenset(group))
        return math.hypot(*(effects[item] for item in group))

    def without(removed):
        return Loss({"y": (effect(set(range(len(effects))) - set(removed)) ** 2, 1.0)})

    return fewest(range(len(effects)), lambda _: effect, without, Limit(limit)).items, len(runs)


@pytest.mark.parametrize("seed", range(5))
def test_three_culprits_among_a_thousand_take_few_runs(seed):
    effects = np.full(1000, 0.001)
    culprits = np.random.default_rng(seed).choice(1000, 3, replace=False)
    effects[culprits] = 0.3, 0.2, 0.1
    found, runs = search(effects, 0.05)
    assert found == list(culprits) and runs < 70


@pytest.mark.parametrize("seed", range(20))
def test_no_smaller_set_meets_the_limit(seed):
    effects = np.random.default_rng(seed).lognormal(-5, 1.2, 40)
    limit = np.linalg.norm(effects) / 3
    found, _ = search(effects, limit)
    assert np.linalg.norm(np.delete(effects, found)) <= limit
    assert np.linalg.norm(np.sort(effects)[: 40 - len(found) + 1]) > limit


def test_a_masked_output_is_judged_at_the_scale_of_its_other_values():
    expected = np.float32([1, -1, 1, -1e9])
    assert loss_of({"y": expected}, {"y": np.float32([2, -2, 2, -1e9])}).error == pytest.approx(1)
    assert loss_of({"y": expected}, {"y": np.float32([1, -1, 1, 0])}).error > 0.5
    assert not Limit(9).allows(loss_of({"y": expected}, {"y": np.float32([np.nan, -1, 1, -1e9])}))


def test_an_error_that_rests_on_one_sample_gets_the_wider_margin():
    even, uneven = ([Loss({"y": (w, 100.0)}) for w in each] for each in ([1] * 4, [4, 0, 0, 0]))
    assert pooled(even).error == pooled(uneven).error == at_worst(even).error
    assert at_worst(uneven).error > 1.5 * at_worst(even).error
