"""What ONNX Runtime's attention operators share. Heads are [batch, heads, tokens, features]."""

from __future__ import annotations

import numpy as np

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import FLOAT, Tensor, concat, count_to, plus

_LOWEST = float(np.finfo(np.float32).min)  # With -inf, a padded row that sees no key would be NaN.


def heads_of(x: Tensor, count: int) -> Tensor:
    return x.reshape(0, 0, count, -1).transpose(0, 2, 1, 3)


def joined(heads: Tensor) -> Tensor:
    return heads.transpose(0, 2, 1, 3).reshape(0, 0, -1)


def scores_of(query: Tensor, key: Tensor) -> Tensor:
    """In FP32, since a product of FP16 heads can overflow before it is scaled."""
    site = query.site
    scale = site.attribute("scale", 0) or query.size(3).cast(FLOAT).op("Sqrt").op("Reciprocal")
    return (query.widened() * scale) @ key.widened().transpose(0, 1, 3, 2)


def attended(
    site: Site, heads: list[Tensor], mask: Tensor | None, bias: Tensor | None, earlier: Tensor
) -> Tensor:
    """For Attention and MultiHeadAttention. `earlier` tokens came before the first query."""
    query, key, value = heads
    with site.in_float32():
        scores, keys = plus(scores_of(query, key), bias), count_to(site, key.size(2))
        if mask is not None:
            penalty = scores.alike(site.attribute("mask_filter_value", -10000.0))
            scores = scores + penalty.where(~_visible(mask, keys, query.size(0)), 0)
        if site.attribute("unidirectional", 0):
            # The last query sees every key, as a decoding step must if its cache is joined outside.
            queries = count_to(site, query.size(2)).unsqueeze(1)
            hidden = (keys > queries + earlier) & (queries < query.size(2) - 1)
            scores = scores.where(~hidden, _LOWEST)
        weights = scores.op("Softmax", axis=3)
    return joined(weights.cast(value.element) @ value)


def _visible(mask: Tensor, keys: Tensor, batch: Tensor) -> Tensor:
    require(1 <= mask.rank <= 3)
    if mask.rank > 1:
        return (mask > 0).unsqueeze(*range(1, 5 - mask.rank))
    # Each sequence's end, and then perhaps each one's start.
    if mask.size(0).value is not None and batch.value is not None:
        require(int(mask.size(0)) in (int(batch), 2 * int(batch)))
    bounds = mask.cast(keys.element).reshape(-1, batch, 1, 1, 1)
    starts = bounds.gather(-1).where(mask.size(0) > batch, 0)
    return (keys < bounds.gather(0)) & ~(keys < starts)


def rotated(heads: Tensor, positions: Tensor, caches: list[Tensor], *, interleaved: bool) -> Tensor:
    """Turns pairs of the first features, by the cosines and sines for [batch, tokens] positions."""
    half = caches[0].size(1)
    cosines, sines = (cache.gather(positions).widened().unsqueeze(1) for cache in caches)
    x = heads.widened()
    if interleaved:
        a, b = x.slice(3, 0, half * 2, 2), x.slice(3, 1, half * 2, 2)
    else:
        a, b = x.slice(3, 0, half), x.slice(3, half, half * 2)
    turned = [a * cosines - b * sines, a * sines + b * cosines]
    if interleaved:
        turned = [concat([part.unsqueeze(4) for part in turned], 4).reshape(0, 0, 0, -1)]
    return concat([*turned, x.slice(3, half * 2)], 3).cast(heads.element)
