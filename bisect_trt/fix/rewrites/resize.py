"""Resizes one axis at a time: each new pixel is a weighted sum of a few gathered ones.

That covers what TensorRT's Resize lacks: antialiasing, `axes`, an aspect ratio policy, and the
symmetric and cropping coordinate modes.
"""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from bisect_trt.fix.rewrites._windows import inside
from bisect_trt.graph.site import NotApplicableError, Site, require
from bisect_trt.graph.tensor import (
    BOOL,
    BYTES,
    FLOAT,
    INT64,
    Tensor,
    constant,
    count_to,
    operand,
    optional,
)

OP_TYPES = ("Resize",)
TITLE = "as weighted gathers along each axis"
_REACH = {"linear": 1, "cubic": 2}  # Pixels on either side that a filter weighs.
_NEAR_TIE = 1e-3  # Above FP32's spacing on an axis of some thousand pixels.


@dataclass(frozen=True)
class _Axis:
    number: int
    old: Tensor
    new: Tensor
    scale: Tensor
    region: tuple[Tensor, Tensor] | None  # Where to crop, as fractions of the axis.


def rewrite(site: Site) -> str:
    x, mode = operand(site, 0), site.attribute("mode", "nearest")
    require(mode == "nearest" or (mode in _REACH and x.element not in BYTES))
    with site.in_float32():
        y, outside_masks = x.widened(), []
        axes = list(_axes(site, x))
        for axis in axes:
            later, resized = x.rank - 1 - axis.number, _is_resized(site, axis, axes)
            places = _places(site, axis).where(resized, count_to(site, axis.new).cast(FLOAT))
            if mode == "nearest":
                y = y.gather(_clamped(_nearest(site, places), axis), axis.number)
            else:
                pixels, weights = _filter(site, axis, places, resized)
                y = y.gather(_clamped(pixels, axis), axis.number).weighted(weights.on_axis(later))
                y = y.reduce("Sum", axis.number + 1)
            if axis.region:
                outside_masks.append(
                    ((places < 0) | (places > axis.old.cast(FLOAT) - 1)).on_axis(later)
                )
        for outside in outside_masks:
            y = y.where(~outside, site.attribute("extrapolation_value", 0.0))
    return y.cast(x.element).name


def _axes(site: Site, x: Tensor) -> Iterator[_Axis]:
    """The axes whose size may change."""
    numbers = [axis % x.rank for axis in site.attribute("axes", range(x.rank))]
    old, sizes = [x.size(number) for number in numbers], optional(site, 3)
    if sizes is None:
        require(operand(site, 2).known.shape == (len(numbers),))
        scales = [operand(site, 2).gather(i) for i in range(len(numbers))]
        new = [(size.cast(FLOAT) * s).cast(INT64) for size, s in zip(old, scales, strict=True)]
    else:
        new = [sizes.gather(i) for i in range(len(numbers))]
        scales = [a.cast(FLOAT) / b.cast(FLOAT) for a, b in zip(new, old, strict=True)]
        if (policy := site.attribute("keep_aspect_ratio_policy", "stretch")) != "stretch":
            scale = scales[0]
            for other in scales[1:]:
                scale = scale.at_most(other) if policy == "not_larger" else scale.at_least(other)
            scales = [scale] * len(numbers)
            new = [(size.cast(FLOAT) * scale + 0.5).cast(INT64) for size in old]
    for i, number in enumerate(numbers):
        region = None
        if site.attribute("coordinate_transformation_mode") == "tf_crop_and_resize":
            roi = operand(site, 1).cast(FLOAT)
            region = roi.gather(i), roi.gather(len(numbers) + i)
        whole = not region or (region[0].value, region[1].value) == (0, 1)
        # Any region of a single pixel is that pixel.
        if not ((whole or old[i].value == 1) and scales[i].value == 1):
            axis = _Axis(number, old[i], new[i], scales[i], region)
            # ONNX Runtime may skip an axis that keeps its size, and ONNX shifts its pixels.
            require(not new[i].equals(old[i]).value or _keeps_every_pixel(site, axis))
            yield axis


def _is_resized(site: Site, axis: _Axis, axes: Sequence[_Axis]) -> Tensor:
    """ONNX Runtime copies an image that keeps its size, and under antialiasing each such axis."""
    deciding = [axis] if site.attribute("antialias", 0) else axes
    changes = [~each.new.equals(each.old) for each in deciding]
    if any(change.value for change in changes):
        return constant(site, value=True, element=BOOL)
    return functools.reduce(Tensor.__or__, changes)


def _keeps_every_pixel(site: Site, axis: _Axis) -> bool:
    if site.attribute("mode", "nearest") != "nearest" or axis.region:
        return False
    picked = _clamped(_nearest(site, _places(site, axis)), axis).known
    return np.array_equal(picked, np.arange(picked.size))


def _places(site: Site, axis: _Axis) -> Tensor:
    """Where each new pixel lies among the old ones."""
    pixels = count_to(site, axis.new).cast(FLOAT)
    old, new = axis.old.cast(FLOAT), axis.new.cast(FLOAT)
    centred, steps, several = (pixels + 0.5) / axis.scale, (new - 1).at_least(1), axis.new > 1
    if axis.region:
        start, end = axis.region
        spread = start * (old - 1) + pixels * (end - start) * (old - 1) / steps
        return spread.where(several, (start + end) * 0.5 * (old - 1))
    match site.attribute("coordinate_transformation_mode", "half_pixel"):
        case "half_pixel":
            return centred - 0.5
        case "pytorch_half_pixel":
            return (centred - 0.5).where(several, 0)
        case "half_pixel_symmetric":
            return old / 2 * (1 - new / (axis.scale * old)) + centred - 0.5
        case "align_corners":
            return pixels * (old - 1) / steps
        case "asymmetric":
            return pixels / axis.scale
    raise NotApplicableError


def _nearest(site: Site, places: Tensor) -> Tensor:
    # A GPU's division may be off in the last bit, which picks the other pixel at a tie.
    doubled = places.known * 2
    if site.attribute("coordinate_transformation_mode") == "half_pixel_symmetric":
        # Its ties fall to either side, by the order of the arithmetic.
        require(np.abs(doubled - doubled.round()).min(initial=1) > _NEAR_TIE)
    rounding = site.attribute("nearest_mode", "round_prefer_floor")
    shifted = {"round_prefer_floor": places - 0.5, "round_prefer_ceil": places + 0.5}
    upwards = rounding in ("ceil", "round_prefer_floor")
    return shifted.get(rounding, places).op("Ceil" if upwards else "Floor").cast(INT64)


def _filter(site: Site, axis: _Axis, places: Tensor, resized: Tensor) -> tuple[Tensor, Tensor]:
    """[new, taps]: the pixels around each place, and their weights."""
    mode = site.attribute("mode")
    squeeze = axis.scale.at_most(1) if site.attribute("antialias", 0) else places.alike(1)
    reach = (squeeze.alike(_REACH[mode]) / squeeze).op("Ceil").cast(INT64)
    first = places.op("Floor").cast(INT64) + 1 - reach
    pixels = first.unsqueeze(1) + count_to(site, reach * 2)
    away = ((pixels.cast(FLOAT) - places.unsqueeze(1)) * squeeze).op("Abs")
    if mode == "linear":
        weights = (1 - away).at_least(0)
    else:
        a = site.attribute("cubic_coeff_a", -0.75)
        near = (away * (a + 2) - (a + 3)) * away * away + 1
        far = (away - 1) * (away - 2) * (away - 2) * a
        weights = near.where(away < 1, far.where(away < 2, 0))
    # Not by way of `squeeze`: TensorRT-RTX 1.6 builds no float that sets a size and is data too.
    weights = weights.where(resized, away.equals(0).cast(FLOAT))
    if site.attribute("exclude_outside", 0):
        weights = weights.where(inside(pixels, axis.old), 0)
    return pixels, weights / weights.reduce("Sum", 1, keep=True)


def _clamped(pixels: Tensor, axis: _Axis) -> Tensor:
    return pixels.at_least(0).at_most(axis.old - 1)
