"""Finds scores that fit a 16-bit type, but are too large for the Softmax that reads them.

A Softmax depends on the differences between scores. Near 2,000, FP16 holds those only to within 1.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, Mapping

import ml_dtypes
import numpy as np

from bisect_trt.conversion.kept import Kept, Reason, in_float32, with_float32_sums
from bisect_trt.graph.index import Graph, spread
from bisect_trt.numerics.noise import PRODUCTS
from bisect_trt.thresholds import COARSE_SCORES

_SOFTMAXES = frozenset({"LogSoftmax", "Softmax"})
_ON_THE_WAY = frozenset("Add Cast Div Identity Mul Reshape Sub Transpose Where".split())


def large_scores(
    graph: Graph,
    formats: Mapping[int, np.dtype],
    peak: Callable[[str], float],
    masked: Collection[str],
) -> Kept:
    """Each such Softmax, and the nodes back to the product that makes its scores."""

    def data_read(index: int) -> list[str]:
        return [name for name in graph.reads[index] if not graph.is_derived(name)]

    def through_masks(index: int) -> Iterator[int]:
        return (graph.producer[name] for name in data_read(index) if name in masked)

    def sources(index: int) -> Iterator[int]:
        if graph.nodes[index].op_type not in PRODUCTS:
            for source in (graph.producer.get(name, -1) for name in data_read(index)):
                if source in formats and graph.nodes[source].op_type in {*_ON_THE_WAY, *PRODUCTS}:
                    yield source

    coarse = []
    for index, dtype in formats.items():
        if graph.nodes[index].op_type in _SOFTMAXES:
            read = (name for each in spread([index], through_masks) for name in data_read(each))
            largest = max((peak(name) for name in read if name not in masked), default=0.0)
            if largest * float(ml_dtypes.finfo(dtype).eps) >= COARSE_SCORES:
                coarse.append(index)
    nodes = [graph.nodes[index] for index in sorted(spread(coarse, sources))]
    wide = in_float32((n.name for n in nodes if n.op_type not in PRODUCTS), Reason.SCORES)
    return wide | with_float32_sums((n.name for n in nodes if n.op_type in PRODUCTS), Reason.SCORES)
