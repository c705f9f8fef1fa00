"""Keeps the elements on one side of a diagonal."""

from __future__ import annotations

from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import BOOL, count_to, operand, optional

OP_TYPES = ("Trilu",)
TITLE = "as a Where on a mask"
DOMAINS = ("", "com.microsoft")


def rewrite(site: Site) -> str:
    x, k = operand(site, 0), optional(site, 1)
    diagonal = count_to(site, x.size(-1)) - count_to(site, x.size(-2)).unsqueeze(1)
    edge = 0 if k is None else k.reshape()
    kept = ~(diagonal < edge if site.attribute("upper", 1) else diagonal > edge)
    return (x & kept if x.element == BOOL else x.where(kept, 0)).name
