"""Leibniz's formula: a signed product for each way to pick one element of every row and column."""

from __future__ import annotations

import itertools

import numpy as np

from bisect_trt.fix.rewrites._tensor import operand
from bisect_trt.fix.site import Site, require

OP_TYPES = ("Det",)
TITLE = "as a sum of products"
_LARGEST = 4  # 24 products. With more, they cancel until few digits are left.


def rewrite(site: Site) -> str:
    x = operand(site, 0)
    require(0 < (side := int(x.size(-1))) <= _LARGEST)
    orders = list(itertools.permutations(range(side)))
    signs = [(-1) ** sum(a > b for a, b in itertools.combinations(order, 2)) for order in orders]
    with site.in_float32():
        flat = x.widened().reshape(*x.sizes[:-2], side * side)
        factors = flat.gather(np.arange(side) * side + np.array(orders), -1)
        y = (factors.reduce("Prod", -1) * signs).reduce("Sum", -1)
    return y.cast(x.element).name
