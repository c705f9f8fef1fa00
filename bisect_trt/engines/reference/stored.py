"""A large weight, left in its file. Only the part that a node is about to use is made FP32.

To widen and round a whole weight takes longer than a product with a hundred rows does, and twice
the weight's memory. A slice stays in the processor's cache from the file to the product.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onnx
import onnxruntime as ort
from onnx import TensorProto

from bisect_trt.engines.capacity import cores
from bisect_trt.graph import weights
from bisect_trt.graph.types import LOW_FLOATS
from bisect_trt.numerics.rounding import MANTISSA_BITS, name_of

_FEWEST_ELEMENTS = 1 << 18  # A smaller weight fits the cache whole.
_WIDENED_AT_ONCE = 1 << 20
_MOST_THREADS = 16  # More would only wait for Python's lock.


@dataclass(frozen=True, eq=False)
class LazyWeight:
    """Stands for FP32 values: the weight's, with each of `steps` applied to every element."""

    array: np.ndarray
    source: Hashable  # Equal only for the same bytes of the same file.
    steps: tuple[tuple[Any, ...], ...] = ()  # Each is a function and its other arguments.

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def size(self) -> int:
        return self.array.size

    @property
    def is_usable_as_it_lies(self) -> bool:
        return not self.steps and self.array.dtype == np.float32

    def fits(self, bits: int) -> bool:
        """Whether its type shows that rounding to these bits of mantissa would move nothing."""
        return not self.steps and MANTISSA_BITS.get(name_of(self.array.dtype), 23) <= bits

    def __getitem__(self, part: Any) -> np.ndarray:
        values = to_float32(self.array[part])
        for function, *arguments in self.steps:
            values = function(values, *arguments)
        return values


def left_in_file(tensor: TensorProto, folder: Path) -> LazyWeight | None:
    """None for any tensor but a large matrix of floats."""
    is_matrix = len(tensor.dims) == 2 and tensor.data_type in LOW_FLOATS | {TensorProto.FLOAT}
    if not is_matrix or math.prod(tensor.dims) < _FEWEST_ELEMENTS:
        return None
    if not weights.is_external(tensor):
        return None
    return LazyWeight(weights.read_tensor(tensor, folder), weights.identity(tensor, folder))


def apply(function: Callable[..., np.ndarray], value: Any, *arguments: Hashable) -> Any:
    """`function` works element by element. On a stored weight it waits until values are read."""
    if isinstance(value, LazyWeight):
        return dataclasses.replace(value, steps=(*value.steps, (function, *arguments)))
    return function(value, *arguments)


def loaded(value: Any) -> Any:
    return value[...] if isinstance(value, LazyWeight) else value


def to_float32(array: np.ndarray) -> np.ndarray:
    """ONNX Runtime widens FP16 with the processor's own instruction, ten times as fast as NumPy."""
    if array.dtype != np.float16 or array.size < _FEWEST_ELEMENTS // 16:
        return array.astype(np.float32, order="C", copy=False)
    flat = np.ascontiguousarray(array).reshape(-1)
    if flat.size <= 2 * _WIDENED_AT_ONCE:
        return _cast().run(None, {"x": flat})[0].reshape(array.shape)
    wide = np.empty(flat.size, np.float32)

    def widen_from(start: int) -> None:
        part = slice(start, start + _WIDENED_AT_ONCE)
        wide[part] = _cast().run(None, {"x": flat[part]})[0]

    list(threads("widen").map(widen_from, range(0, flat.size, _WIDENED_AT_ONCE)))
    return wide.reshape(array.shape)


@functools.cache
def threads(job: str) -> ThreadPoolExecutor:
    """Each job has its own, since one may wait for another."""
    return ThreadPoolExecutor(min(cores(), _MOST_THREADS), job)


@functools.cache
def _cast() -> ort.InferenceSession:
    model = onnx.parser.parse_model(
        '<ir_version: 8, opset_import: ["": 17]> '
        "widen (float16[n] x) => (float[n] y) {y = Cast<to = 1>(x)}"
    )
    options = ort.SessionOptions()
    options.enable_cpu_mem_arena = options.enable_mem_pattern = False
    options.intra_op_num_threads = 1
    return ort.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
