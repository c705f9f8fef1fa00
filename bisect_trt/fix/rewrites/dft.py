"""The transform along one axis, forwards or back. Padding with zeros only shortens the sums."""

from __future__ import annotations

from bisect_trt.fix.rewrites._fourier import transform
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import FLOAT, INT64, count_to, operand, optional

OP_TYPES = ("DFT",)
TITLE = "as a product with sines and cosines"


def rewrite(site: Site) -> str:
    x, length = operand(site, 0), optional(site, 1)
    inverse, onesided = site.attribute("inverse", 0), site.attribute("onesided", 0)
    if site.opset < 20:
        axis = site.attribute("axis", 1) % x.rank
    else:
        axis = (int(operand(site, 2)) if site.optional_input(2) else -2) % x.rank
    last, size, to_real = x.rank - 1, x.size(axis), inverse and onesided
    require(axis < last)
    natural = (size - 1) * 2 if to_real else size
    period = natural if length is None else length.cast(INT64).reshape()
    half = period // 2 + 1
    if to_real and size.value is not None and half.value is not None:
        require(int(size) == int(half))  # ONNX and ONNX Runtime pad and cut a spectrum differently.
    given = size.at_most(half if to_real else period)
    order = [*(i for i in range(last) if i != axis), axis, last]
    with site.in_float32():
        y = x.widened().transpose(*order).slice(-2, 0, given)
        if to_real:  # Each bin but the two ends also stands for its mirror image.
            bins = count_to(site, given)
            y = y * (((bins > 0) & (bins * 2 < period)).cast(FLOAT) + 1).unsqueeze(1)
        wanted = half if onesided and not inverse else period
        y = transform(y, given, wanted, period, int(x.size(-1)), 1 if inverse else -1)
        if inverse:
            y = (y.slice(-1, 0, 1) if to_real else y) / period.cast(FLOAT)
    return y.transpose(*map(order.index, range(x.rank))).cast(x.element).name
