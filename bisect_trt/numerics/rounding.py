"""Rounds FP32 arrays as a shorter mantissa would, leaving the exponent's range alone."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np

MANTISSA_BITS = {"float16": 10, "bfloat16": 7}
_CHUNK = 1 << 17
_TASK = 1 << 20
_EXPONENT = np.uint32(0x7F800000)
_TOP_EXPONENT = np.uint32(0x7F000000)


@functools.cache
def name_of(dtype: np.dtype) -> str:
    """NumPy works a name out anew each time, which takes longer than a small node does."""
    return dtype.name


def is_float(dtype: np.dtype) -> bool:
    return "float" in name_of(dtype)


def largest_finite(dtype: np.dtype) -> float:
    return float(ml_dtypes.finfo(dtype).max)


@functools.cache
def overflows_from(dtype: np.dtype) -> float:
    """The least magnitude that becomes infinity. Up to there, it rounds to the largest value."""
    limits = ml_dtypes.finfo(dtype)
    return float(2.0**limits.maxexp * (1 - 2.0 ** -(limits.nmant + 2)))


def convert(array: np.ndarray, dtype: np.dtype | type) -> np.ndarray:
    """A cast in which overflow is an expected result, not a warning."""
    if array.dtype == dtype:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, copy=False)


def through(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """FP32 values as they come back from a narrower type, its range included."""
    if dtype != np.float16 or array.dtype != np.float32:
        return convert(convert(array, dtype), np.float32)
    source = np.ascontiguousarray(array).reshape(-1)
    held = np.empty_like(source)

    # NumPy's own cast to FP16 is ten times slower. Adding a large number drops the same digits.
    def hold_from(first: int) -> None:
        for start in range(first, min(first + _TASK, source.size), _CHUNK):
            chunk, out = source[start : start + _CHUNK], held[start : start + _CHUNK]
            power = (chunk.view(np.uint32) & _EXPONENT).view(np.float32)
            large = power.clip(2.0**-14, 2.0**16) * np.float32(1.5 * 2**13)
            with np.errstate(over="ignore", invalid="ignore"):
                np.subtract(chunk + large, large, out=out)
                out *= np.float32(2.0**112)  # What FP16 cannot hold now overflows FP32 too.
                out *= np.float32(2.0**-112)
            np.copysign(out, chunk, out=out)

    _in_parallel(hold_from, source.size)
    return held.reshape(array.shape)


def largest_magnitude(array: np.ndarray) -> float:
    """Among the finite values."""
    wide = array if array.dtype.char in "fd" else convert(array, np.float32)
    peak = max(wide.max(initial=0), -wide.min(initial=0))
    return float(peak if np.isfinite(peak) else np.abs(wide[np.isfinite(wide)]).max(initial=0))


def round_mantissa(
    array: np.ndarray, bits: int, seed: int | None, *, truncate: bool = False
) -> np.ndarray:
    """Rounds to nearest, or with a seed up or down at random. A value that fits never moves."""
    if bits >= 23:
        return convert(convert(array, np.float32), array.dtype)
    source = np.ascontiguousarray(convert(array, np.float32)).reshape(-1).view(np.uint32)
    rounded = np.empty_like(source)
    dropped = 23 - bits
    keep = np.uint32(0xFFFFFFFF << dropped & 0xFFFFFFFF)

    def round_from(first: int) -> None:
        for start in range(first, min(first + _TASK, source.size), _CHUNK):
            chunk, out = source[start : start + _CHUNK], rounded[start : start + _CHUNK]
            if truncate:
                out[:] = chunk
            elif seed is None:
                np.add(chunk, np.uint32(1 << dropped - 1), out=out)
            else:
                offset = (seed * 40503 + start // _CHUNK * 7919) % _CHUNK
                np.add(chunk, _dither(dropped)[offset : offset + chunk.size], out=out)
            out &= keep
            # NaN and infinity stay as they are, and the largest finite values must not become them.
            exponents = chunk & _EXPONENT
            if exponents.max() >= _TOP_EXPONENT:
                np.copyto(out, chunk, where=exponents >= _TOP_EXPONENT)

    _in_parallel(round_from, source.size)
    return rounded.view(np.float32).reshape(array.shape).astype(array.dtype, copy=False)


def jitter(array: np.ndarray, bits: float, seed: int) -> np.ndarray:
    """Moves every value by up to half a unit, even one that fits."""
    source = array.reshape(-1)
    draws = np.roll(_dither(16), seed * 40503)[: source.size].astype(np.float32)
    factors, jittered = 1 + (draws * 2.0**-16 - 0.5) * 2.0**-bits, np.empty_like(source)
    for start in range(0, source.size, 2 * _CHUNK):
        chunk = source[start : start + 2 * _CHUNK]
        with np.errstate(over="ignore", invalid="ignore"):
            moved = chunk * factors[: chunk.size]
        jittered[start : start + chunk.size] = np.where(np.isfinite(moved), moved, chunk)
    return jittered.reshape(array.shape)


def _in_parallel(work: Callable[[int], None], size: int) -> None:
    if size > _TASK:
        list(_threads().map(work, range(0, size, _TASK)))
    else:
        work(0)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(min(os.cpu_count() or 1, 8))


@functools.cache
def _dither(dropped: int) -> np.ndarray:
    return np.random.default_rng(0).integers(0, 1 << dropped, 2 * _CHUNK, dtype=np.uint32)
