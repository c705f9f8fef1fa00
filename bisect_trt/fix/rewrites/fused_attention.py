"""ONNX Runtime's Attention, which also projects its input to queries, keys and values."""

from __future__ import annotations

import itertools

from bisect_trt.fix.rewrites._attention import attended, heads_of
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import concat, constant, operand, optional, plus

OP_TYPES = ("Attention",)
TITLE = "with standard operators"
DOMAINS = ("com.microsoft",)


def rewrite(site: Site) -> list[str]:
    site.require_only(
        *("num_heads", "scale", "mask_filter_value", "qkv_hidden_sizes", "unidirectional"),
        do_rotary=0,
        rotary_embedding_dim=0,
        past_present_share_buffer=0,
    )
    require(not any(site.inputs[6:]))
    x, weights, past = operand(site, 0), operand(site, 1), optional(site, 4)
    widths = site.attribute("qkv_hidden_sizes") or [int(weights.size(1)) // 3] * 3
    projected = plus(x @ weights, optional(site, 2))
    query, key, value = (
        heads_of(projected.slice(2, start, end), site.attribute("num_heads"))
        for start, end in itertools.pairwise(itertools.accumulate(widths, initial=0))
    )
    earlier = constant(site, 0)
    if past is not None:
        key, value = concat([past.gather(0), key], 2), concat([past.gather(1), value], 2)
        earlier = past.size(3)
    y = attended(site, [query, key, value], optional(site, 3), optional(site, 5), earlier)
    return [y.name, concat([key.unsqueeze(0), value.unsqueeze(0)], 0).name]
