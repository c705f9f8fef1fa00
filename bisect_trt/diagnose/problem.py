"""What is to be diagnosed, and the equipment to do it with."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from bisect_trt.engines.oracle import Bench
from bisect_trt.experiment import BuildConfig, Profile
from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import WeightFile
from bisect_trt.inputs.bind import Sample
from bisect_trt.numerics.evaluation import Reference
from bisect_trt.search.lab import Lab, Listener, Tactics

# Given an output's name, its expected value and its actual one: is it good enough?
Judge = Callable[[str, np.ndarray, np.ndarray], bool]


@dataclass(frozen=True, eq=False)
class Problem:
    graph: Graph
    samples: Sequence[Sample]
    config: BuildConfig = BuildConfig()  # noqa: RUF009
    profiles: tuple[Profile, ...] = ()
    good: Graph | None = None
    judge: Judge | None = None
    engine_file: str = ""
    unhonoured: tuple[str, ...] = ()  # Flags of the user's build that ours lacks.


@dataclass(frozen=True)
class Workshop:
    bench: Bench
    reference: Callable[[Graph, int], Reference]
    scratch: Path
    tactics: Tactics = Tactics()  # noqa: RUF009
    python: str = ""  # The candidate's interpreter.

    def lab(self, graph: Graph, listener: Listener) -> Lab:
        engine = self.bench.engine.info
        ours = graph.weights_folder.is_relative_to(self.scratch.resolve())
        converted = WeightFile(graph.weights_folder / "converted.bin") if ours else None
        oracle = self.bench.oracle(graph, converted)
        reference = self.reference(graph, engine.float32_bits)
        return Lab(graph, oracle, reference, engine, listener, self.tactics)
