"""Moves quantisers to symmetric INT8. TensorRT refuses ONNX Runtime's default zero points."""

from __future__ import annotations

import numpy as np

from bisect_trt.graph.index import Graph
from bisect_trt.quantisation.grid import Grid
from bisect_trt.quantisation.quantisers import Quantiser
from bisect_trt.quantisation.study import Study

_LAST_CODE = 127


def asymmetric(study: Study) -> list[Quantiser]:
    """Those of eight bits that are unsigned or have a zero point, and whose codes go uncast."""
    graph = study.graph

    def is_direct(q: Quantiser) -> bool:
        made = (graph.producer.get(graph.nodes[pair.dequantise].input[0]) for pair in q.pairs)
        return q.is_stored or list(made) == [pair.quantise for pair in q.pairs]

    return [
        q
        for q in study.quantisers
        if (q.grid.dtype == np.uint8 or (q.grid.dtype == np.int8 and q.grid.zero.any()))
        and is_direct(q)
    ]


def made_symmetric(study: Study) -> Study:
    """The study of the model in which each of those covers its old range, with zero at zero."""
    variants = study.variants
    graph = Graph(
        variants.to_deploy({q: _centred(q.grid) for q in asymmetric(study)}), variants.folder
    )
    original = study.original or Graph(
        variants.to_deploy(dict.fromkeys(study.counted)), variants.folder
    )
    return study.of(graph, original)


def _centred(grid: Grid) -> Grid:
    first, last = grid.limits
    steps = np.maximum(grid.zero - first, last - grid.zero) / _LAST_CODE
    scale = np.asarray(grid.scale * steps, np.float32)
    return Grid(np.dtype(np.int8), scale, np.zeros_like(scale), grid.axis, grid.block)
