"""What is to be diagnosed, and the equipment to do it with."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from bisect_trt.engines.custom import Candidate
from bisect_trt.engines.oracle import Engines
from bisect_trt.experiment import BuildConfig, Profile, Shape
from bisect_trt.graph.index import Graph
from bisect_trt.graph.weights import WeightFile
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.files import Stored
from bisect_trt.numerics.evaluation import Reference
from bisect_trt.trial.context import Context, Listener, SearchOptions

# Given an output's name, its expected value and its actual one: is it good enough?
Judge = Callable[[str, np.ndarray, np.ndarray], bool]


@dataclass(frozen=True, eq=False)
class Given:
    """What a caller in Python hands over that no flag can name."""

    samples: Sequence[Sequence[Stored]] = ()
    expected: Sequence[Stored] = ()
    judge: Judge | None = None
    candidate: Candidate | None = None


NOTHING_GIVEN = Given()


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
    widened: frozenset[str] = frozenset()  # Nodes that a fix keeps in FP32.
    covering: bool = False  # The profile is ours, made to hold samples that differ in shape.
    shapes: Mapping[str, Shape] = field(default_factory=dict)  # As given by --shapes.

    @property
    def widened_nodes(self) -> frozenset[int]:
        return frozenset(self.graph.index[n] for n in self.widened if n in self.graph.index)


@dataclass(frozen=True)
class Session:
    engines: Engines
    reference: Callable[[Graph, int], Reference]
    scratch: Path
    options: SearchOptions = SearchOptions()  # noqa: RUF009
    python: str = ""  # The candidate's interpreter.

    def context(self, graph: Graph, listener: Listener) -> Context:
        engine = self.engines.engine.info
        oracle = self.engines.oracle(graph, self.weight_file(graph, "converted.bin"))
        reference = self.reference(graph, engine.float32_bits)
        return Context(graph, oracle, reference, engine, listener, self.options)

    def weight_file(self, graph: Graph, name: str) -> WeightFile | None:
        """Beside the graph's weights, unless those are in a folder of the user's."""
        ours = graph.weights_folder.is_relative_to(self.scratch.resolve())
        return WeightFile(graph.weights_folder / name) if ours else None
