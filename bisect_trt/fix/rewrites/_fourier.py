"""The discrete Fourier transform, as a product with a matrix of sines and cosines."""

from __future__ import annotations

import math

from onnx import TensorProto

from bisect_trt.graph.site import require
from bisect_trt.graph.tensor import FLOAT, Tensor, concat, count_to

_LONGEST = 4096  # The matrix has the square of this: 64 MiB for each of its parts.
_LARGEST_HALF = 65504


def transform(
    x: Tensor, given: Tensor, wanted: Tensor, period: Tensor, parts: int, sign: int
) -> Tensor:
    """From [..., given, parts] to [..., wanted, 2]. A real signal has one part, a complex two."""
    site = x.site
    require(parts in (1, 2) and (period.value is None or 0 < int(period) <= _LONGEST))
    turns = count_to(site, given).unsqueeze(1) * count_to(site, wanted) % period
    angles = turns.cast(FLOAT) / period.cast(FLOAT) * (2 * math.pi * sign)
    cosines, sines = angles.op("Cos"), angles.op("Sin")
    signal = concat([x.gather(part, -1) for part in range(parts)], -1)
    real, imaginary = ([cosines, sines.op("Neg")], [sines, cosines])
    matrix = concat([concat(real[:parts], 0), concat(imaginary[:parts], 0)], 1)
    y = _precise_product(signal, matrix)
    return concat([y.slice(-1, 0, wanted).unsqueeze(-1), y.slice(-1, wanted).unsqueeze(-1)], -1)


def _precise_product(a: Tensor, b: Tensor) -> Tensor:
    """TF32 keeps 11 bits of each factor, which drowns quiet frequencies. So each goes in two."""
    (a_high, a_low), (b_high, b_low) = _halves(a), _halves(b)
    return concat([a_high, a_high, a_low], -1) @ concat([b_high, b_low, b], 0)


def _halves(x: Tensor) -> tuple[Tensor, Tensor]:
    high = x.op("Clip", -_LARGEST_HALF, _LARGEST_HALF).cast(TensorProto.FLOAT16).cast(FLOAT)
    return high, x - high
