"""What the oracle needs from a candidate engine."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

import numpy as np
import onnx

from bisect_trt.core.experiment import EngineInfo, Experiment, Outcome


@dataclass(frozen=True)
class Build:
    model: onnx.ModelProto
    weights_folder: Path  # Where the model's external data is.
    experiment: Experiment
    precision_flag: str = ""  # These two only for a weakly typed engine.
    float32_nodes: tuple[str, ...] = ()
    share: float = 1.0  # Of the whole model's nodes.
    load_plan: Path | None = None  # The engine as it was built earlier.
    save_plan: Path | None = None
    timing_cache: Path | None = None  # Ours, which is written too.
    file: Path | None = None  # The user's own file, to be built in place of `model`.


class Engine(Protocol):
    """Holds one built engine at a time."""

    @property
    def info(self) -> EngineInfo: ...

    def build(self, build: Build) -> Outcome:
        """Gives `BUILT`, with the layers if they are known, or a failure."""

    def run(self, feeds: Mapping[str, np.ndarray], experiment: Experiment) -> Outcome:
        """Runs the engine that was built last."""

    def close(self) -> None:
        """Ends whatever it is doing, for good."""
