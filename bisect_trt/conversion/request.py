"""What the user has asked of a model in FP16 or BF16."""

from __future__ import annotations

from dataclasses import dataclass

from bisect_trt.graph.index import Graph
from bisect_trt.quantisation.loss import Limit
from bisect_trt.thresholds import RANGE_MARGIN


@dataclass(frozen=True, eq=False)
class ConversionRequest:
    margin: float = RANGE_MARGIN
    original: Graph | None = None  # The FP32 model, of one that was converted already.
    limit: Limit = Limit()  # noqa: RUF009

    @property
    def is_graded(self) -> bool:
        """Whether the model is held to its FP32 original, and not only to its own types."""
        return self.original is not None or bool(self.limit)
