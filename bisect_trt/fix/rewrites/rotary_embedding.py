"""ONNX Runtime's rotary position embedding."""

from __future__ import annotations

from bisect_trt.fix.rewrites._attention import heads_of, joined, rotated
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import INT64, count_to, operand

OP_TYPES = ("RotaryEmbedding",)
TITLE = "with standard operators"
DOMAINS = ("com.microsoft",)


def rewrite(site: Site) -> str:
    site.require_only(
        "num_heads", "rotary_embedding_dim", "interleaved", scale=1, is_packed_batching=0
    )
    x, positions, *caches = (operand(site, position) for position in range(4))
    require(x.rank in (3, 4))
    turned = site.attribute("rotary_embedding_dim", 0) or 2 * int(caches[0].size(1))
    require(turned == 2 * int(caches[0].size(1)))
    heads = x
    if x.rank == 3 and site.attribute("rotary_embedding_dim", 0):
        heads = heads_of(x, site.attribute("num_heads"))
    elif x.rank == 3:
        heads = x.reshape(0, 0, -1, turned).transpose(0, 2, 1, 3)
    if positions.rank < 2:  # Only the first token's position is given.
        positions = positions.cast(INT64).reshape(1, 1) + count_to(site, heads.size(2))
    y = rotated(heads, positions, caches, interleaved=site.attribute("interleaved", 0))
    return (joined(y) if x.rank == 3 else y).name
