"""Counts the different results of many runs of one engine, where the engine is."""

from __future__ import annotations

import time
from typing import Any, Iterator, Mapping

import numpy as np

from . import wire
from .spill import Room

_MOST_KEPT = 6
_KEPT_BYTES = 1 << 28  # Each result is judged, which takes time. Memory does not decide this.
_CHUNK = 1 << 20  # Elements, so that no comparison copies a whole tensor.


class Tally:
    """Keeps the first result, the next few that differ, and the one farthest from the first.

    The first other result to recur is kept too: in a frequent race, it is the right one.
    Past `held` bytes, it keeps them in files.
    """

    def __init__(
        self, runs: int, seconds: float, first: Mapping[str, Any], held: int = _KEPT_BYTES
    ) -> None:
        self._hold = Room(held).hold
        self.runs = 1
        self._least, self._began, self._seconds = runs, time.perf_counter(), seconds
        size = sum(_array(value).nbytes for value in first.values())
        self._room = min(_KEPT_BYTES // max(size, 1), _MOST_KEPT)
        self.results: list[Mapping[str, Any]] = [
            self._copy(first) if runs > 1 or seconds else first
        ]
        self.counts = [1]  # Runs whose result was not kept are in none of these.
        self._farthest = -1.0
        self._unkept: set[int] | None = set()  # Checksums, until one of them has recurred.
        self._names = sorted(first, key=lambda name: _array(first[name]).size)  # Cheapest first.

    @property
    def left(self) -> int:
        """About how many more runs are wanted."""
        spent = time.perf_counter() - self._began
        in_time = (self._seconds - spent) * self.runs / max(spent, 1e-9)
        return max(self._least - self.runs, min(int(in_time), self.runs), 0)

    def add(self, result: Mapping[str, Any]) -> None:
        self.runs += 1
        for place, kept in enumerate(self.results):
            if all(_same(kept[name], result[name]) for name in self._names):
                self.counts[place] += 1
                return
        if len(self.results) > self._room:
            if self._recurs(result):
                self._room += 1
                self.results.insert(self._room, self._copy(result))
                self.counts.insert(self._room, 2)
                return
            apart = max(_apart(value, result[name]) for name, value in self.results[0].items())
            if apart <= self._farthest:
                return
            self._farthest = apart
            del self.results[self._room + 1 :], self.counts[self._room + 1 :]
        self.results.append(self._copy(result))
        self.counts.append(1)

    def reply(self, path: str) -> dict[str, Any]:
        names = ["tensors", *(f"other {number}" for number in range(1, len(self.results)))]
        written = {n: wire.write(f"{path}.{n}", each) for n, each in zip(names, self.results)}
        return {**written, "counts": self.counts, "runs": self.runs}

    def _recurs(self, result: Mapping[str, Any]) -> bool:
        if self._unkept is None:
            return False
        checksum = hash(
            tuple(hash(part.tobytes()) for v in result.values() for part, _ in _chunks(v, v))
        )
        if checksum not in self._unkept:
            self._unkept.add(checksum)
            return False
        self._unkept = None
        return True

    def _copy(self, result: Mapping[str, Any]) -> dict[str, Any]:
        return {
            name: value._replace(data=self._hold(value.data.copy()))
            if isinstance(value, wire.Raw)
            else self._hold(value.copy())
            for name, value in result.items()
        }


def _array(value: Any) -> np.ndarray:
    if not isinstance(value, wire.Raw):
        return np.asarray(value)
    return value.data.view(wire.numpy_dtype(value.dtype) or np.uint8)


def _chunks(one: Any, other: Any) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    first, again = _array(one).reshape(-1), _array(other).reshape(-1)
    for start in range(0, first.size, _CHUNK):
        yield first[start : start + _CHUNK], again[start : start + _CHUNK]


def _same(one: Any, other: Any) -> bool:
    if one.shape != other.shape or _array(one).dtype.kind in "OU":
        return np.array_equal(one.shape, other.shape) and np.array_equal(one, other)
    return all(first.tobytes() == again.tobytes() for first, again in _chunks(one, other))


def _apart(one: Any, other: Any) -> float:
    """Roughly: it only picks the run that the reference then judges."""
    if one.shape != other.shape:
        return float("inf")
    first, again = _array(one), _array(other)
    if first.dtype.kind != "f":
        return float(np.count_nonzero(first != again)) / max(first.size, 1)
    if np.any(np.isfinite(first) != np.isfinite(again)):
        return float("inf")
    sample = first[(first != again) & np.isfinite(first)]
    sample = sample[:: sample.size // 999 + 1].astype(np.float64)
    usual, apart = np.median(np.abs(sample)) if sample.size else 0.0, 0.0
    for pair in _chunks(one, other):
        moved = (pair[0] != pair[1]) & np.isfinite(pair[0])
        was, now = (each[moved].astype(np.float64) for each in pair)
        apart = max(apart, (np.abs(now - was) / (np.abs(was) + usual + 1e-30)).max(initial=0))
    return float(apart)
