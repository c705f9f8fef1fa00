"""Takes the candidate's place where none starts, so that the reference can still be asked."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from bisect_trt.core.experiment import EngineInfo, Experiment, Outcome
from bisect_trt.engines.engine import Build
from bisect_trt.errors import UnfitError


class AbsentEngine:
    def __init__(self, why: UnfitError) -> None:
        self.info = EngineInfo("no engine", cannot_run=why.problem)
        self._why = why

    def build(self, build: Build) -> Outcome:
        raise self._why

    def run(self, feeds: Mapping[str, np.ndarray], experiment: Experiment) -> Outcome:
        raise self._why

    def close(self) -> None:
        pass
