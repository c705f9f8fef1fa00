"""What is to be diagnosed."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import onnx

from bisect_trt.conversion.request import ConversionRequest
from bisect_trt.core.experiment import BuildConfig, Profile, Shape
from bisect_trt.graph.index import Graph
from bisect_trt.inputs.bind import Sample
from bisect_trt.inputs.files import Stored
from bisect_trt.numerics.compare import Judge
from bisect_trt.quantisation.accuracy import Accuracy


@dataclass(frozen=True, eq=False)
class Problem:
    """A model, its samples, and how the user builds and judges it."""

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
    accuracy: Accuracy | None = None  # What was asked about the cost of quantisation.
    conversion: ConversionRequest = field(default_factory=ConversionRequest)
    held_to_float: bool = False  # A fix is also judged against the float model, by its caller.
    used_profile: int = 0  # A sample runs under this one, if it holds the sample.
    actual: Mapping[str, Stored] = field(default_factory=dict)  # The user's, for the only sample.
    build_only: bool = False  # The candidate is never run.
    # `fix` needs no proof. So the search may end once it knows the block that holds a race, or
    # one place of a fault that has several.
    to_cure: bool = False
    # By name, the nodes in whose place `graph` reads recorded draws.
    random_nodes: Mapping[str, onnx.NodeProto] = field(default_factory=dict)

    @property
    def has_outputs_to_check(self) -> bool:
        return bool(self.actual) or any(each.expected or each.inner for each in self.samples)

    @property
    def widened_nodes(self) -> frozenset[int]:
        return frozenset(self.graph.index[n] for n in self.widened if n in self.graph.index)
