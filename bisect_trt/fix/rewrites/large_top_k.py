"""Several TopKs within TensorRT's limit, each of what those before it have left."""

from __future__ import annotations

import numpy as np

from bisect_trt.definitions.selection import LARGEST_K, top_k
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import operand

OP_TYPES = ("TopK",)
TITLE = f"in rounds of {LARGEST_K:,}"
_MOST_ROUNDS = 64
_LOWEST = float(np.finfo(np.float32).min)


def rewrite(site: Site) -> list[str]:
    x, count, axis = operand(site, 0), int(operand(site, 1)), site.attribute("axis", -1)
    require(LARGEST_K < count <= _MOST_ROUNDS * LARGEST_K)
    with site.in_float32():
        scores = x.widened() if site.attribute("largest", 1) else x.widened().op("Neg")
        # Only what a round has taken is then at minus infinity.
        _, places = top_k(scores.op("Max", _LOWEST), count, axis % x.rank)
    return [x.op("GatherElements", places, axis=axis).name, places.name]
