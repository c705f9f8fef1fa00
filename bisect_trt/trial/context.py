"""Everything a search may consult about one graph, and how it tells of its progress."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

from bisect_trt.experiment import EngineInfo, Experiment, Oracle
from bisect_trt.graph.index import Graph
from bisect_trt.numerics.evaluation import Reference


class Listener(Protocol):
    def step(self, name: str) -> None: ...

    def suspects(self, names: Sequence[str]) -> None: ...

    def warn(self, text: str) -> None: ...


@dataclass(frozen=True)
class SearchOptions:
    binary: bool = False
    max_marks: int = 256
    max_marked_bytes: int = 1 << 30
    rebuilds: int | None = None  # Extra builds of the plain model, to catch a flaky builder.


@dataclass
class Context:
    graph: Graph
    oracle: Oracle
    reference: Reference
    engine: EngineInfo
    listener: Listener
    options: SearchOptions = SearchOptions()
    # On a flaky engine, how many right answers in a row it takes to believe one.
    runs_to_pass: int = 1
    builds_to_pass: int = 1
    runs_differ: bool = False  # The fault is not the same in every run.

    def saw(self, text: str) -> None:
        """Tells a listener that has `saw` what the latest build showed."""
        if tell := getattr(self.listener, "saw", None):
            tell(text)

    def prefetch(self, experiment: Callable[[], Experiment | None]) -> None:
        """A hint of what may be asked next, for an oracle that has `prefetch` and an idle worker."""
        if hint := getattr(self.oracle, "foresee", None):
            hint(experiment)
