"""The one primitive: an experiment with its expected values, profiles and repeats."""

from bisect_trt.trial.context import Context, SearchOptions
from bisect_trt.trial.repeats import Repeats
from bisect_trt.trial.trial import Observation, Trial

__all__ = ["Context", "Observation", "Repeats", "SearchOptions", "Trial"]
