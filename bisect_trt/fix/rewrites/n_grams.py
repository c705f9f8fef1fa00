"""Counts n-grams of integers by comparing every one in the input with every one in the pool."""

from __future__ import annotations

import numpy as np

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import FLOAT, INT64, Tensor, count_to, filled, operand

OP_TYPES = ("TfIdfVectorizer",)
TITLE = "as comparisons with its pool"


def rewrite(site: Site) -> str:
    x, pool = operand(site, 0), site.attribute("pool_int64s")
    require(pool and x.rank in (1, 2))
    starts, columns = site.attribute("ngram_counts"), site.attribute("ngram_indexes")
    require(len(set(columns)) == len(columns))
    with site.in_float32():
        tokens, width = x.cast(INT64), max(columns) + 1
        y, first = filled(x.cast(FLOAT), 0, *x.sizes[:-1], width), 0
        for n, (start, end) in enumerate(zip(starts, [*starts[1:], len(pool)], strict=True), 1):
            require((end - start) % n == 0)
            grams = np.array(pool[start:end]).reshape(-1, n)
            own, first = columns[first : first + len(grams)], first + len(grams)
            if own and site.attribute("min_gram_length") <= n <= site.attribute("max_gram_length"):
                source = np.full(width, -1)
                source[own] = range(len(own))
                y = y + _counts(site, tokens, grams).gather(source.clip(0), -1) * (source >= 0)
        if site.attribute("mode") == "IDF":
            y = y.at_most(1)
        if site.attribute("mode") != "TF" and (weights := site.attribute("weights")):
            # Otherwise ONNX weighs by place in the pool, and ONNX Runtime by column.
            require(columns == list(range(len(weights))))
            y = y * weights
    return y.name


def _counts(site: Site, tokens: Tensor, grams: np.ndarray) -> Tensor:
    n, length = grams.shape[1], tokens.size(-1)
    gaps = np.arange(1, site.attribute("max_skip_count") + 2) if n > 1 else np.ones(1)
    places = count_to(site, length).on_axis(2) + np.outer(gaps, np.arange(n))
    found = tokens.gather(places.at_most(length - 1), -1).unsqueeze(-2)
    same = found.equals(grams) & (places < length).unsqueeze(-2)
    return same.cast(FLOAT).reduce("Min", -1).reduce("Sum", -3, -2)
