"""What the user has asked about the cost of quantisation."""

from __future__ import annotations

from dataclasses import dataclass

from bisect_trt.graph.index import Graph
from bisect_trt.quantisation.loss import Limit


@dataclass(frozen=True, eq=False)
class Accuracy:
    """A Q/DQ model, the float model that it is held to, and how close it has to be."""

    graph: Graph
    original: Graph | None = None
    limit: Limit = Limit()  # noqa: RUF009
    simulated: bool = False  # The pairs are ours, placed from a calibration cache.
    unscaled: tuple[str, ...] = ()  # Layers for whose inputs that cache has no scale.
