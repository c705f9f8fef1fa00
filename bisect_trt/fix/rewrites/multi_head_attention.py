"""ONNX Runtime's attention over queries, keys and values that are already projected."""

from __future__ import annotations

from bisect_trt.fix.rewrites._attention import attended, heads_of
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import concat, constant, operand, optional

OP_TYPES = ("MultiHeadAttention",)
TITLE = "with standard operators"
DOMAINS = ("com.microsoft",)


def rewrite(site: Site) -> list[str]:
    site.require_only("num_heads", "scale", "mask_filter_value", "unidirectional")
    require(not any(site.inputs[8:]))
    given, bias = [operand(site, position) for position in range(3)], optional(site, 3)
    require([x.rank for x in given] in ([3, 3, 3], [3, 4, 4]))
    heads, start = [], constant(site, 0)
    for x in given:
        if x.rank == 3:  # Keys and values that come as heads have their bias already.
            biased = x if bias is None else x + bias.slice(0, start, start + x.size(2))
            start, x = start + x.size(2), heads_of(biased, site.attribute("num_heads"))
        heads.append(x)
    earlier = constant(site, 0)
    if past := optional(site, 6):
        require(given[1].rank == 3 and site.has_output(1) and site.has_output(2))
        heads[1:] = concat([past, heads[1]], 2), concat([operand(site, 7), heads[2]], 2)
        earlier = past.size(2)
    y = attended(site, heads, optional(site, 4), optional(site, 5), earlier)
    return [y.name, *(x.name for x in heads[1:] if given[1].rank == 3)]
