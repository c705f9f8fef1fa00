"""The one primitive: an experiment goes to an oracle, and an outcome comes back."""

from __future__ import annotations

import enum
import re
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING, Any, Protocol

from bisect_trt.core.options import FLAGS
from bisect_trt.engines.table import EngineKind
from bisect_trt.errors import first_line

if TYPE_CHECKING:
    import numpy as np

    from bisect_trt.core.findings import FileChange

    Tensors = Mapping[str, np.ndarray]

Shape = tuple[int, ...]


@dataclass(frozen=True)
class Span:
    """How a tensor varies over one optimisation profile: at its min, opt and max."""

    shapes: tuple[Shape, Shape, Shape]
    values: tuple[Shape, Shape, Shape] | None = None  # Only for a tensor that holds a shape.


Profile = Mapping[str, Span]
_CONSTRAINTS = ("precision_constraints", "layer_precisions", "layer_output_types")


@dataclass(frozen=True)
class BuildConfig:
    """How the user builds. Of these flags, the search itself reads all but `settings`."""

    precision: str = ""  # "fp16" or "bf16" lowers an FP32 model.
    tf32: bool = True
    strongly_typed: bool = False
    timing_cache: str = ""
    plugins: tuple[str, ...] = ()
    provider_options: tuple[tuple[str, str], ...] = ()
    disabled_optimizers: tuple[str, ...] = ()  # Passes of ONNX Runtime's own optimiser.
    settings: tuple[tuple[str, Any], ...] = ()  # As the rows of `options.py` name them.
    also_bf16: bool = False  # With "fp16", the builder picks either for each layer.
    pinned: tuple[str, ...] = ()  # The nodes that the layer precisions hold in FP32.
    dynamic_plugins: int = 0  # So many of the last `plugins` are for the plugin registry.
    interface_types: tuple[tuple[str, str], ...] = ()  # For the file. Our copy has Casts for them.

    def but(self, **changes: Any) -> BuildConfig:
        """Takes fields and settings alike."""
        own = {name: changes.pop(name) for name in vars(self).keys() & changes}
        return replace(self, **own, settings=tuple({**dict(self.settings), **changes}.items()))

    @property
    def coarsest(self) -> str:
        return "bf16" if self.also_bf16 else self.precision

    def converted(self, engine: EngineInfo) -> BuildConfig:
        """For a model that has the types in it. A weakly typed builder would drop its Casts."""
        typed = engine.precision_flags
        return self.unconstrained().but(precision="", also_bf16=False, strongly_typed=typed)

    def unconstrained(self) -> BuildConfig:
        kept = tuple(item for item in self.settings if item[0] not in _CONSTRAINTS)
        return replace(self, settings=kept, pinned=())

    def flat(self) -> dict[str, Any]:
        """For an adapter. A setting that was not given is None."""
        own = {name: value for name, value in vars(self).items() if name != "settings"}
        return {
            **{flag.setting: None for flag in FLAGS.values() if flag.setting},
            **own,
            **dict(self.settings),
        }

    def flags(self) -> dict[str, Any]:
        """Those that are set, by their fields in the request."""
        values = {**self.flat(), self.precision: True, "no_tf32": not self.tf32}
        static = len(self.plugins) - self.dynamic_plugins
        values.update(plugins=self.plugins[:static], dynamic_plugins=self.plugins[static:])
        values.update({"bf16": True} if self.also_bf16 else {})
        given = {name: values.get(flag.setting or name) for name, flag in FLAGS.items()}
        return {name: value for name, value in given.items() if value or type(value) is int}


class Form(enum.Enum):
    """How close to the user's file the model is that an engine is given."""

    COPY = "copy"  # Our working copy: no annotations, and large weights outside the model.
    FAITHFUL = "faithful"  # With the file's annotations, inline weights and weights as inputs.
    FILE = "file"  # The file itself. A part of it, or a converted model, can only be faithful.


@dataclass(frozen=True, eq=False)
class Experiment:
    """Some nodes of one graph, by index, with values for what they read.

    A feed or constant replaces that tensor for every reader, even if its producer is among the
    nodes. Experiments that differ only in feed values or the fields from `runs` to `timed`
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
    runs: int = 1  # At least this many back to back,
    seconds: float = 0.0  # and for at least this long.
    shares_gpu: bool = False  # Other work interrupts those runs.
    profile: int = 0
    specialized: bool = False  # Kernels compiled for this very shape, where the engine has them.
    timed: bool = False  # Also measure the engine's latency.
    parse_only: bool = False  # With `build_only`: the engine may stop once it has parsed.
    form: Form = Form.COPY
    changes: tuple[FileChange, ...] | None = None  # Read the file, and write it with just these.
    keeps_cache: bool = False  # Really build it, and also return the timing cache of that build.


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
    tactic: str = ""
    formats: str = ""  # Of its outputs: their types and layouts.


@dataclass(frozen=True, eq=False)
class Outcome:
    """What the candidate made of an experiment."""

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
    runs: int = 1  # `tensors` is what the first of them gave.
    others: tuple[Tensors, ...] = ()  # The first few other results, and the farthest off.
    counts: tuple[int, ...] = (1,)  # How many runs gave `tensors`, and each of those.
    timing_cache: str = ""  # A scratch file with what a fresh build, or one that keeps it, picked.

    @property
    def results(self) -> list[Outcome]:
        """An outcome for each different result."""
        return [replace(self, tensors=each, others=()) for each in (self.tensors, *self.others)]

    @property
    def failed(self) -> bool:
        return self.status not in (Status.RAN, Status.BUILT)

    @property
    def said(self) -> str:
        return first_line(self.message or self.status.value)

    @property
    def size(self) -> int:
        groups = self.tensors, self.unfused, *self.others
        return sum(value.nbytes for group in groups for value in group.values())


class Oracle(Protocol):
    """Answers experiments on one graph."""

    def __call__(self, experiment: Experiment) -> Outcome:
        """Raises InconclusiveError once the budget is spent."""

    def begin(self, experiment: Experiment) -> bool:
        """This will be asked next. True if it is now being made in the background."""

    def prefetch(self, experiments: Iterable[Experiment]) -> None:
        """What may be asked next, in place of any earlier hint. Read only if there are spares."""


@dataclass(frozen=True)
class EngineInfo:
    """What the candidate at hand can do: its row of the table, and what it says of itself."""

    name: str
    version: str = ""
    gpu: str = ""
    driver: str = ""
    cannot_run: str = ""  # Why it can only parse and build here.
    float32_bits: int = 10  # Mantissa bits that its FP32 results can be trusted to.
    probed: bool = False  # Probes may show that it keeps more.
    repeat_seconds: float = 0.0  # How long it is run back to back, in case it has a race.
    precision_flags: bool = False  # Weakly typed: FP16 is a builder flag, not a model's type.
    repeatable_builds: bool = True
    shows_unfused: bool = False
    specializes: bool = False
    saves_plans: bool = False  # A built engine can be written to a file and loaded again.
    lacks: Sequence[str] = field(default=(), hash=False)  # Flags, by their fields in the request.
    kind: EngineKind = EngineKind()  # noqa: RUF009
    device: int = 0  # Which of the visible GPUs it is on.

    @property
    def title(self) -> str:
        return f"{self.kind.title or self.name} {self.version}".strip()

    @property
    def capability(self) -> int:
        """Its GPU's compute capability, as 86 for 8.6."""
        found = re.search(r"\(sm_(\d+)\)", self.gpu)
        return int(found[1]) if found else 0

    @property
    def release(self) -> tuple[int, ...]:
        """Of the classic TensorRT that reads trtexec's flags as this engine does, if any."""
        own = tuple(map(int, re.findall(r"\d+", self.version)[:2]))
        return own if self.kind.has_own_release else self.kind.like_release

    def lowers_by_flag(self, config: BuildConfig) -> bool:
        """Whether FP16 or BF16 is asked of the builder. If not, the model has to be converted."""
        return self.precision_flags and not config.strongly_typed
