"""Takes integers apart into bits by division, joins those as booleans, and adds them up again."""

from __future__ import annotations

import functools

from bisect_trt.fix.rewrites._integers import held, limits, without_sign
from bisect_trt.graph.site import Site
from bisect_trt.graph.tensor import BOOL, Tensor, operand

OP_TYPES = ("BitwiseAnd", "BitwiseNot", "BitwiseOr", "BitwiseXor")
TITLE = "with integer arithmetic"
_BITS_AT_ONCE = 16  # Their sum is exact even where a reduction goes through floats.


def rewrite(site: Site) -> str:
    logic, first = site.node.op_type.removeprefix("Bitwise"), operand(site, 0)
    if first.element == BOOL:
        return site.op(logic, *site.inputs)
    kind, a = limits(first), held(first)
    if logic == "Not":
        return ((kind.max + kind.min) - a).cast(first.element).name

    b, width, parts = held(operand(site, 1)), kind.max.bit_length(), []
    for low in range(0, width, _BITS_AT_ONCE):
        powers = [1 << bit for bit in range(min(_BITS_AT_ONCE, width - low))]
        ones = _bits(a, low, powers).op(logic, _bits(b, low, powers))
        parts.append(a.alike(powers).where(ones, 0).reduce("Sum", -1) * (1 << low))
    y = functools.reduce(Tensor.__add__, parts)
    if kind.min:
        y = (y - kind.max - 1).where((a < 0).op(logic, b < 0), y)
    return y.cast(first.element).name


def _bits(x: Tensor, low: int, powers: list[int]) -> Tensor:
    digits = (without_sign(x) // (1 << low)).unsqueeze(-1) // powers % 2
    return digits.equals(1).op("Xor", (x < 0).unsqueeze(-1))
