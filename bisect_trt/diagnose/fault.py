"""What a diagnosis establishes, as facts. `explain/` puts them into words."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import onnx

from bisect_trt.core.experiment import EngineInfo, Shape
from bisect_trt.core.findings import FileChange, Kind, Picture, Rate, VersionResult
from bisect_trt.diagnose.locate.builds import Pick
from bisect_trt.diagnose.locate.good_model import GoodModel
from bisect_trt.numerics.compare import Comparison
from bisect_trt.trial import Observation, Trial


@dataclass(frozen=True)
class ShapeDependence:
    """Where a fault begins, and whether the shape that is run or the profile decides."""

    failing: Mapping[str, Shape]
    passing: Mapping[str, Shape] | None
    profile_matters: bool | None
    dynamic: bool  # The user's profile holds a range of shapes.
    wrong_rows: tuple[int, ...]
    batch: int
    needs_distinct_rows: bool
    declared: Mapping[str, onnx.ValueInfoProto]  # The model's inputs, to name their sizes.


@dataclass(frozen=True)
class Cause:
    """What runs out in a number format, and where."""

    name: str
    node: int
    value: float = 0.0  # How large or small it gets, or how many times it magnifies rounding.
    dtype: np.dtype | None = None
    tensor: str = ""
    divisors: tuple[tuple[str, int], ...] = ()  # Divided by these, its inputs give a right result.
    limit: float = 0.0  # Where a quantiser's range ends,
    share: float = 0.0  # and how much lies beyond.


@dataclass(frozen=True, eq=False)
class Fault:
    """One cause of a symptom, with the trials behind it. `classify/` has a subclass for each kind.

    A search yields a fault as soon as it has one, and again, changed, as it learns more.
    """

    trial: Trial  # In which it shows.
    kind: Kind = "fusion"
    nodes: frozenset[int] = frozenset()
    proven: bool = False
    observation: Observation | None = None  # Of `trial`.
    cut: Trial | None = None  # In which it shows alone.
    marked: Mapping[str, Comparison] = field(default_factory=dict)  # How each mark compared.
    rate: Rate | None = None
    shapes: ShapeDependence | None = None
    cause: Cause | None = None
    tactics: tuple[Pick, ...] = ()
    triggers: tuple[str, ...] = ()
    hiders: tuple[str, ...] = ()
    inner: Fault | None = None  # The same fault, found in the body of its If, Loop or Scan.
    cured_by: tuple[FileChange, ...] = ()
    versions: tuple[VersionResult, ...] = ()
    right_on: EngineInfo | None = None  # Another version, which lacks the fault.
    picture: Picture | None = None
    uncovered_by: str = ""  # The remedies after which it showed.
    advice: str = ""  # The next step, once it is known which remedies apply.
    engine_ran: bool = True  # False if the reference alone shows it.
    withdrawn: bool = False  # It turned out to be of our making.
    identity: object = field(default_factory=object)  # Shared by all its changed copies.

    @property
    def gives_no_values(self) -> bool:
        return self.observation is not None and self.observation.outcome.failed


@dataclass(frozen=True, eq=False)
class Circumstances:
    """What was learnt of the symptom before any node was suspected."""

    good: GoodModel
    look_inside: Callable[[Fault], Fault | None]
    rate: Rate | None = None
    shapes: ShapeDependence | None = None
    on_random: Trial | None = None  # The model on random data, if it is right there.
    tried_random: bool = False
    unsteady: bool = False  # Always wrong, but not always in the same way.
    to_cure: bool = False  # As in `Problem`.
