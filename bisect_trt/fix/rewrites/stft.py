"""Gathers the frames, weighs them with the window and transforms each."""

from __future__ import annotations

from bisect_trt.fix.rewrites._fourier import transform
from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import INT64, count_to, operand, optional

OP_TYPES = ("STFT",)
TITLE = "as a product of its frames with sines and cosines"


def rewrite(site: Site) -> str:
    x, step = operand(site, 0), operand(site, 1).cast(INT64).reshape()
    window, stated = optional(site, 2), optional(site, 3)
    require(x.rank in (2, 3))  # PyTorch leaves out the last axis of a real signal.
    if window is not None:
        length = window.size(0)
    else:
        length = x.size(1) if stated is None else stated.cast(INT64).reshape()
    starts = count_to(site, (x.size(1) - length) // step + 1) * step
    wanted = length // 2 + 1 if site.attribute("onesided", 1) else length
    with site.in_float32():
        signal = x.widened().on_axis(3 - x.rank)
        frames = signal.gather(starts.unsqueeze(1) + count_to(site, length), 1)
        if window is not None:
            frames = frames * window.widened().unsqueeze(1)
        y = transform(frames, length, wanted, length, int(x.size(2)) if x.rank == 3 else 1, -1)
    return y.cast(x.element).name
