"""The files of trtexec's --dumpRawBindingsToFile, which are named NAME.ROLE.DIMS.TYPE.raw."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

import ml_dtypes
import numpy as np

from bisect_trt.errors import InputError

_TYPES = {
    **{name: np.dtype(name) for name in ("int8", "int32", "int64", "uint8", "bool")},
    "fp32": np.dtype(np.float32),
    "fp16": np.dtype(np.float16),
    "bf16": np.dtype(ml_dtypes.bfloat16),
    "fp8": np.dtype(ml_dtypes.float8_e4m3fn),
}
_FILE_NAME = re.compile(
    rf"(.+)\.(input|output)\.((?:-?\d+(?:\.-?\d+)*)?)\.({'|'.join(_TYPES)})\.raw", re.ASCII
)


@dataclass(frozen=True)
class Dump:
    """What such a file's name says of its bytes."""

    name: str
    role: str
    dims: tuple[int, ...]  # A size that depends on the data is -1.
    dtype: np.dtype

    def read(self, path: Path) -> np.ndarray:
        size, known = path.stat().st_size, min(self.dims, default=0) >= 0
        if known:
            fits = size == math.prod(self.dims) * self.dtype.itemsize
        else:
            fits = size % self.dtype.itemsize == 0
        if not fits:
            raise InputError(
                f"{path} has {size:,} bytes, which is not what its name says.",
                "Dump it again, from an engine whose inputs and outputs are in the linear format.",
            )
        return np.fromfile(path, self.dtype).reshape(self.dims if known else -1)


def dump_of(path: Path) -> Dump | None:
    if (found := _FILE_NAME.fullmatch(path.name)) is None:
        return None
    dims = tuple(int(size) for size in found[3].split(".") if size)
    return Dump(found[1], found[2], dims, _TYPES[found[4]])


def tensor_named(written: str, names: Sequence[str]) -> str | None:
    """trtexec writes an underscore for each byte of a name that a file's name should not have."""
    if written in names:
        return written
    alike = [n for n in names if re.sub(rb"[^\w.,-]", b"_", n.encode()).decode() == written]
    return alike[0] if len(alike) == 1 else None
