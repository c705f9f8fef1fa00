"""ONNX Runtime's causal attention for language models, with its cache of keys and values."""

from __future__ import annotations

import math

from bisect_trt.fix.rewrites._attention import heads_of, joined, rotated, scores_of
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import (
    INT64,
    Tensor,
    concat,
    count_to,
    operand,
    optional,
    vector,
)

OP_TYPES = ("GroupQueryAttention",)
TITLE = "with standard operators"
DOMAINS = ("com.microsoft",)


def rewrite(site: Site) -> list[str]:
    site.require_only(
        *("num_heads", "kv_num_heads", "scale", "softcap", "local_window_size"),
        *("do_rotary", "rotary_interleaved"),
        causal=1,
        smooth_softmax=0,
        qk_output=0,
    )
    require(not any(site.inputs[9:]))
    query, key, value = _heads(site)
    tokens, total = operand(site, 0).size(1), operand(site, 6).cast(INT64).reshape()
    lengths = operand(site, 5).cast(INT64).reshape(-1, 1) + 1
    # A first prompt is as long as the whole, and its shorter rows are padded at the end.
    earlier = (lengths - tokens) * (~tokens.equals(total)).cast(INT64)
    positions = earlier + count_to(site, tokens)
    if site.attribute("do_rotary", 0):
        caches, pairs = (
            [operand(site, 7), operand(site, 8)],
            site.attribute("rotary_interleaved", 0),
        )
        query, key = (rotated(x, positions, caches, interleaved=pairs) for x in (query, key))

    past = optional(site, 3)
    room = total if past is None else total.at_least(past.size(2))
    slots = count_to(site, room)
    key, value = (
        _cached(optional(site, position), new, slots, earlier, tokens)
        for position, new in ((3, key), (4, value))
    )
    own = positions.unsqueeze(1, 3)
    visible = ~(slots > own) & (slots < lengths.unsqueeze(2, 3))
    if (window := site.attribute("local_window_size", -1)) >= 0:
        require(window)
        visible = visible & (slots > own - window)
    return [_attended(site, query, key, value, visible).name, key.name, value.name]


def _heads(site: Site) -> list[Tensor]:
    queries, shared = site.attribute("num_heads"), site.attribute("kv_num_heads")
    require(shared and queries % shared == 0)
    if site.optional_input(1):
        return [heads_of(operand(site, i), n) for i, n in enumerate((queries, shared, shared))]
    packed, values = heads_of(operand(site, 0), queries + 2 * shared), queries + shared
    return [packed.slice(1, 0, queries), packed.slice(1, queries, values), packed.slice(1, values)]


def _cached(
    past: Tensor | None, new: Tensor, slots: Tensor, earlier: Tensor, tokens: Tensor
) -> Tensor:
    """Each row's earlier tokens, then its new ones, then zeros."""
    both = new if past is None else concat([past, new], 2)
    used, first_new = slots < earlier + tokens, 0 if past is None else past.size(2)
    places = slots.where(slots < earlier, slots - earlier + first_new).where(used, 0)
    places = places.unsqueeze(1, 3).op("Expand", vector(new.site, [1, new.size(1), 1, new.size(3)]))
    return both.op("GatherElements", places, axis=2).where(used.unsqueeze(1, 3), 0)


def _attended(site: Site, query: Tensor, key: Tensor, value: Tensor, visible: Tensor) -> Tensor:
    """The heads that share a key head go as more of its queries, so that no key is copied."""
    queries, shared, tokens = (
        site.attribute("num_heads"),
        site.attribute("kv_num_heads"),
        query.size(2),
    )
    with site.in_float32():
        scores = scores_of(query.reshape(0, shared, -1, query.size(3)), key)
        scores = scores.reshape(0, queries, tokens, -1)
        if (cap := site.attribute("softcap", 0)) > 0:
            scores = (scores / cap).op("Tanh") * cap
        weights = scores.where(visible, -math.inf).op("Softmax", axis=3).where(visible, 0)
    y = weights.cast(value.element).reshape(0, shared, -1, key.size(2)) @ value
    return joined(y.reshape(0, queries, tokens, -1))
