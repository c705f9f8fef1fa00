"""Whether a fault needs the user's own input."""

from __future__ import annotations

import numpy as np

from bisect_trt.core.experiment import Status
from bisect_trt.diagnose.reproduce import undefined
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.numerics.rounding import is_float
from bisect_trt.trial import Trial


def on_random_data(bad: ModelRun) -> tuple[bool, Trial | None]:
    """Whether random data could be tried, and the trial on it if it is right there."""
    if bad.model.problem.to_cure:
        return False, None  # No remedy depends on the answer.
    trial, rng = bad.trial, np.random.default_rng(0)
    feeds = dict(trial.experiment.feeds)
    floats = [name for name in trial.graph.inputs if name in feeds and is_float(feeds[name].dtype)]
    for name in floats:
        feeds[name] = np.asarray(rng.standard_normal(feeds[name].shape)).astype(feeds[name].dtype)
    if not (floats and bad.observation.symptom) or bad.setup.sample.random or bad.is_race:
        return False, None
    random = trial.but(feeds=feeds, lender=trial.expected)
    if undefined.left_open(random) or undefined.only_nan(random):
        return False, None
    observation = random.observe()
    if observation.outcome.status is not Status.RAN:
        return False, None
    right = all(found.right for found in observation.comparisons.values())
    return right or bool(observation.symptom), random if right else None
