"""Everything a search may consult about one graph, and how it tells of its progress."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from bisect_trt.core.experiment import BuildConfig, EngineInfo, Oracle
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.compare import Comparison
from bisect_trt.numerics.evaluation import Reference, Rounding
from bisect_trt.system.memory import Memory


class Listener(Protocol):
    """Hears what happens on the way. Nothing that it is told can be read back."""

    def step(self, name: str) -> None: ...

    def suspects(self, names: Sequence[str]) -> None: ...

    def saw(self, text: str) -> None:
        """What the latest build showed. An empty text says that another experiment begins."""

    def compared(self, outputs: Mapping[str, Comparison]) -> None:
        """The outputs that the verdict is about."""

    def depends_on(self, shapes: Any) -> None:
        """How the symptom hangs on shapes, in case the run ends before a node is named."""

    def warn(self, text: str) -> None: ...

    def note(self, text: str) -> None: ...


@dataclass(frozen=True)
class SearchOptions:
    binary: bool = False
    max_marks: int = 256
    rebuilds: int | None = None  # Extra builds of the plain model, to catch a flaky builder.
    memory: Memory = Memory()  # noqa: RUF009


@dataclass(frozen=True)
class Context:
    """One graph, with the candidate and the reference that answer experiments on it."""

    graph: Graph
    oracle: Oracle
    reference: Reference
    engine: EngineInfo
    listener: Listener
    options: SearchOptions
    deadline: Callable[[str], float]  # The seconds that a stage of the whole model may take.
    for_graph: Callable[[Graph, Listener], Context]  # The same engines, for another graph.
    rounding: Callable[[Graph, BuildConfig], Rounding]
