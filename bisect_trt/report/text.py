"""Small pieces of wording that every report shares."""

from __future__ import annotations

import math
import unicodedata

from bisect_trt.findings import Measurement, TensorInfo

_DTYPES = {
    "float32": "f32",
    "float16": "f16",
    "bfloat16": "bf16",
    "float64": "f64",
    "int64": "i64",
    "int32": "i32",
}


def printable(text: str) -> str:
    """Escape sequences and direction marks in a model's names are shown, not obeyed."""
    return "".join(
        character.encode("unicode_escape").decode()
        if unicodedata.category(character) in ("Cc", "Cf", "Cs", "Zl", "Zp")
        else character
        for character in text
    )


def number(value: float) -> str:
    if not math.isfinite(value):
        return str(value)
    if value == 0 or 0.01 <= abs(value) < 1000:
        return f"{value:.2g}" if value < 10 else f"{value:.0f}"
    return f"{value:.1e}".replace("e-0", "e-").replace("e+0", "e").replace("e+", "e")


def error_of(measurement: Measurement) -> str:
    if measurement.error is not None:
        return number(measurement.error)
    return "other shape" if measurement.state == "shape" else "NaN/inf"


def type_of(tensor: TensorInfo) -> str:
    shape = "?" if tensor.shape is None else ",".join(map(str, tensor.shape))
    return f"{_DTYPES.get(tensor.dtype, tensor.dtype)}[{shape}]"
