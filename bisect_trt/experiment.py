"""The one primitive: an experiment goes to an oracle, and an outcome comes back."""

from __future__ import annotations

import enum
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Protocol

if TYPE_CHECKING:
    import numpy as np

    from bisect_trt.findings import FileChange

    Tensors = Mapping[str, np.ndarray]

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Span:
    """How a tensor varies over one optimisation profile: at its min, opt and max."""

    shapes: tuple[Shape, Shape, Shape]
    values: tuple[Shape, Shape, Shape] | None = None  # Only for a tensor that holds a shape.


Profile = Mapping[str, Span]


@dataclass(frozen=True)
class BuildConfig:
    precision: str = ""  # "fp16" or "bf16" lowers an FP32 model.
    tf32: bool = True
    strongly_typed: bool = False
    optimization_level: int | None = None
    workspace_bytes: int | None = None
    sparse_weights: bool = False
    timing_cache: str = ""
    plugins: tuple[str, ...] = ()
    provider_options: tuple[tuple[str, str], ...] = ()
    disabled_optimizers: tuple[str, ...] = ()  # Passes of ONNX Runtime's own optimiser.


class Form(enum.Enum):
    """How close to the user's file the model is that an engine is given."""

    COPY = "copy"  # Our working copy: no annotations, and large weights outside the model.
    FAITHFUL = "faithful"  # With the file's annotations, inline weights and weights as inputs.
    FILE = "file"  # The file itself. A part of it, or a converted model, can only be faithful.


@dataclass(frozen=True, eq=False)
class Experiment:
    """Some nodes of one graph, by index, with values for what they read.

    A feed or constant replaces that tensor for every reader, even if its producer is among the
    nodes. Experiments that differ only in feed values or the fields from `run_repeat` to `timed`
    share one engine.
    """

    nodes: frozenset[int]
    outputs: tuple[str, ...]
    feeds: Tensors
    constants: Tensors = field(default_factory=dict)
    config: BuildConfig = BuildConfig()
    profiles: tuple[Profile, ...] = ()
    widened: frozenset[int] = frozenset()  # Held in FP32 whatever their type or the config.
    unfused: bool = False  # Also return the tensors that the engine leaves unfused.
    build_only: bool = False
    engine_file: str = ""  # Load this engine and build nothing.
    build_repeat: int = 0
    run_repeat: int = 0
    profile: int = 0
    specialized: bool = False  # Kernels compiled for this very shape, where the engine has them.
    timed: bool = False  # Also measure the engine's latency.
    parse_only: bool = False  # With `build_only`: the engine may stop once it has parsed.
    form: Form = Form.COPY
    changes: tuple[FileChange, ...] | None = None  # Read the file, and write it with just these.


class Status(enum.Enum):
    RAN = "ran"
    BUILT = "built"  # Built but not run: there is no GPU, or a run was not asked for.
    PARSE_ERROR = "parse error"
    BUILD_ERROR = "build error"
    START_ERROR = "start error"
    RUN_ERROR = "run error"
    CRASH = "crash"
    TIMEOUT = "timeout"
    OUT_OF_MEMORY = "out of memory"
    HARNESS_ERROR = "harness error"  # Our side could not put the question.


@dataclass(frozen=True)
class Layer:
    """A layer of a built engine, and the ONNX nodes that went into it."""

    name: str
    nodes: tuple[str, ...]
    outputs: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Outcome:
    status: Status
    tensors: Tensors = field(default_factory=dict)
    stage: str = ""
    message: str = ""
    named_nodes: Mapping[str, str] = field(default_factory=dict)  # Name to the engine's reason.
    layers: tuple[Layer, ...] = ()
    unfused: Tensors = field(default_factory=dict)  # By the engine's own names.
    elsewhere: tuple[str, ...] = ()  # Nodes that a provider left to another one.
    latency: float | None = None  # Seconds a run, without copies to and from the GPU.
    types: Mapping[str, str] = field(default_factory=dict)  # Of the engine's inputs and outputs.

    @property
    def failed(self) -> bool:
        return self.status not in (Status.RAN, Status.BUILT)

    @property
    def size(self) -> int:
        return sum(v.nbytes for group in (self.tensors, self.unfused) for v in group.values())


class Oracle(Protocol):
    def __call__(self, experiment: Experiment) -> Outcome:
        """Raises InconclusiveError once the budget is spent."""


@dataclass(frozen=True)
class EngineInfo:
    name: str
    version: str = ""
    gpu: str = ""
    driver: str = ""
    cannot_run: str = ""  # Why it can only parse and build here.
    float32_bits: int = 10  # Mantissa bits that its FP32 results can be trusted to.
    precision_flags: bool = False  # Weakly typed: FP16 is a builder flag, not a model's type.
    repeatable_builds: bool = True
    shows_unfused: bool = False
    specializes: bool = False
    saves_plans: bool = False  # A built engine can be written to a file and loaded again.

    def lowers_by_flag(self, config: BuildConfig) -> bool:
        """Whether FP16 or BF16 is asked of the builder. If not, the model has to be converted."""
        return self.precision_flags and not config.strongly_typed
