"""Sliding windows, one axis at a time, as gathers."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from bisect_trt.graph.site import Site, require
from bisect_trt.graph.tensor import Tensor, count_to


@dataclass(frozen=True)
class Window:
    """How a kernel slides along one axis of `size` elements."""

    size: Tensor
    kernel: int
    stride: int
    dilation: int
    before: Tensor  # The padding.
    after: Tensor
    count: Tensor

    def places(self) -> Tensor:
        """[count, kernel]: what each window reads. In the padding, that is outside the axis."""
        site = self.size.site
        starts = count_to(site, self.count) * self.stride - self.before
        return starts.unsqueeze(1) + count_to(site, self.kernel) * self.dilation


def windows(site: Site, sizes: Sequence[Tensor], kernels: Sequence[int]) -> list[Window]:
    """By the attributes that pooling and convolution share."""
    rank, auto_pad = len(sizes), site.attribute("auto_pad", "NOTSET")
    strides, dilations = (site.attribute(name) or [1] * rank for name in ("strides", "dilations"))
    pads = (auto_pad == "NOTSET" and site.attribute("pads")) or [0] * 2 * rank
    require(len(kernels) == len(strides) == len(dilations) == rank and len(pads) == 2 * rank)
    require(rank and min(*kernels, *strides, *dilations) > 0 and min(pads) >= 0)
    found = []
    for axis, size in enumerate(sizes):
        kernel, stride, dilation = kernels[axis], strides[axis], dilations[axis]
        span = (kernel - 1) * dilation + 1
        before, after = size.alike(pads[axis]), size.alike(pads[rank + axis])
        if auto_pad.startswith("SAME"):
            # Otherwise ONNX and ONNX Runtime pad by different amounts.
            require(dilation == 1 and stride <= kernel)
            count = (size + (stride - 1)) // stride
            padding = (count - 1) * stride + span - size
            before = (padding + int(auto_pad == "SAME_LOWER")) // 2
            after = padding - before
        elif site.attribute("ceil_mode", 0):
            room = size + before + after - span  # Below zero, a division rounds up by itself.
            count = room.where(room < 0, room + (stride - 1)) // stride + 1
            count = count.where((count - 1) * stride < size + before, count - 1)
        else:
            count = (size + before + after - span) // stride + 1
        found.append(Window(size, kernel, stride, dilation, before, after, count))
    return found


def inside(places: Tensor, size: Tensor) -> Tensor:
    return (places > -1) & (places < size)


def taken(x: Tensor, axis: int, later: int, places: Tensor, valid: Tensor, fill: float) -> Tensor:
    """Gathers on an axis that `later` ones follow, with `fill` where a place is not valid."""
    if valid.value is not None and valid.value.all():
        return x.gather(places, axis)
    return x.gather(places.where(valid, 0), axis).where(valid.on_axis(later), fill)
