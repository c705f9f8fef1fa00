"""Gaussian elimination with partial pivoting: the determinant is the product of the pivots.

A sum of products has fewer nodes, but cancels when the rows share a large offset.
"""

from __future__ import annotations

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import INT64, Tensor, count_to, operand

OP_TYPES = ("Det",)
TITLE = "by Gaussian elimination"
_LARGEST = 8  # Each row costs about fifty nodes.


def rewrite(site: Site) -> str:
    x = operand(site, 0)
    side = int(x.size(-1))
    require(0 < side <= _LARGEST)
    with site.in_float32():
        rest = x.widened()
        y = rest.alike(1)
        for rows in range(side, 1, -1):
            factor, rest = _eliminated(rest, rows, x.rank - 2)
            y = factor * y
        y = (rest * y).reduce("Sum", -2, -1)
    return y.cast(x.element).name


def _eliminated(matrix: Tensor, rows: int, axis: int) -> tuple[Tensor, Tensor]:
    """The signed pivot of the first column, and the smaller matrix. `axis` is that of the rows."""
    best = matrix.slice(-1, 0, 1).op("Abs").op("ArgMax", element=INT64, axis=axis, keepdims=1)
    is_best = best.equals(count_to(matrix.site, rows).unsqueeze(1))
    pivot_row = matrix.where(is_best, 0).reduce("Sum", -2, keep=True)
    others = matrix.slice(-2, 0, 1).where(is_best, matrix).slice(-2, 1)
    pivot = pivot_row.slice(-1, 0, 1)
    # Under a pivot of zero there are only zeros.
    multiples = others.slice(-1, 0, 1) / pivot.where(~pivot.equals(0), 1)
    smaller = others.slice(-1, 1) - multiples * pivot_row.slice(-1, 1)
    return pivot.where(best.equals(0), pivot.op("Neg")), smaller
