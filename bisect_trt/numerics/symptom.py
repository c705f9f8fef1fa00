"""What is wrong with a model, recorded once, so that no search drifts to another bug."""

from __future__ import annotations

import enum
import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np

from bisect_trt.numerics.chunks import chunks, identical
from bisect_trt.numerics.compare import Comparison, State
from bisect_trt.numerics.distance import distance, errors_of_chunk, misplaced, scale_of
from bisect_trt.numerics.rounding import is_float
from bisect_trt.thresholds import SAME_WITHIN


class Match(enum.Enum):
    SAME = "same"
    CHANGED = "changed"  # Still wrong, in another way.
    GONE = "gone"
    BROKEN = "broken"  # No answer: the experiment failed for a reason of its own.


@dataclass(frozen=True, eq=False)
class WrongTensor:
    expected: np.ndarray
    actual: np.ndarray
    comparison: Comparison

    @property
    def distinctive(self) -> bool:
        """Whether the values identify their cause. Wrong floats do, but NaN or a label does not."""
        return self.comparison.state is State.VALUES and is_float(self.expected.dtype)

    @property
    def mask(self) -> np.ndarray:
        """The elements that are wrong."""
        if not is_float(self.expected.dtype):
            return np.asarray(self.expected != self.actual)
        least = min(3 * self._threshold, self._worst / 2)
        wrong = np.concatenate([np.abs(errors) > least for errors in self._errors(self.actual)])
        if (part := self.comparison.part) is None:
            return wrong.reshape(self.expected.shape)
        mask = np.zeros(self.expected.shape, bool)
        mask[(slice(None),) * part.axis + (part.places,)] = wrong.reshape(part.of(mask).shape)
        return mask

    def error_of(self, actual: np.ndarray, found: Comparison) -> float:
        """The error of other values, measured as this one's was: within its part, if any."""
        if self.comparison.part is None or actual.shape != self.expected.shape:
            return found.error
        return distance(self._wrong_part(self.expected), self._wrong_part(actual)).bulk

    def offset(self, actual: np.ndarray) -> float:
        """How far other values are from these wrong ones. Up to 1 is rounding."""
        return (
            distance(self._wrong_part(self.actual), self._wrong_part(actual)).bulk / self._threshold
        )

    def match(self, actual: np.ndarray, comparison: Comparison) -> Match:
        if comparison.right:
            return Match.GONE
        if actual.shape != self.actual.shape:
            return Match.CHANGED
        if self.comparison.state is State.SHAPE or identical(actual, self.actual):
            return Match.SAME
        if not is_float(self.expected.dtype):
            turned = np.count_nonzero(actual != self.actual)
            same = turned <= SAME_WITHIN * np.count_nonzero(self.actual != self.expected)
            return Match.SAME if same else Match.CHANGED

        moved = size = 0.0
        if math.isinf(self._worst):
            for right, *both in chunks(
                *map(self._wrong_part, (self.expected, self.actual, actual))
            ):
                before, after = (misplaced(right, each) for each in both)
                moved += int(np.count_nonzero(before != after))
                size += int(np.count_nonzero(before))
            return Match.SAME if moved <= SAME_WITHIN * size else Match.CHANGED
        # Only where the fault shows: elsewhere a million roundings could outweigh one element.
        for before, after in zip(self._errors(self.actual), self._errors(actual), strict=True):
            shows = np.maximum(np.abs(before), np.abs(after)) > 0.1 * self._worst
            old, new = before[shows].astype(np.float64), after[shows].astype(np.float64)
            moved += float(np.square(new - old).sum())
            size += float(np.square(old).sum())
        return Match.SAME if moved <= SAME_WITHIN**2 * size else Match.CHANGED

    @functools.cached_property
    def _worst(self) -> np.float32:
        if self.comparison.state is State.NON_FINITE:
            return np.float32(np.inf)
        return max(np.abs(errors).max() for errors in self._errors(self.actual))

    @property
    def _threshold(self) -> float:
        return self.comparison.margin.bulk * self.comparison.noise

    def _wrong_part(self, tensor: np.ndarray) -> np.ndarray:
        return self.comparison.part.of(tensor) if self.comparison.part else tensor

    def _errors(self, actual: np.ndarray) -> Iterator[np.ndarray]:
        expected = self._wrong_part(self.expected)
        typical = scale_of(expected).typical
        for right, got in chunks(expected, self._wrong_part(actual)):
            yield errors_of_chunk(right, got, typical)


@dataclass(frozen=True, eq=False)
class Symptom:
    """The wrong outputs. With none, it says that the engines agree."""

    wrong: Mapping[str, WrongTensor]

    def __bool__(self) -> bool:
        return bool(self.wrong)

    def within(self, other: Symptom) -> Symptom:
        """Only the outputs that are wrong in the other too."""
        return Symptom({name: wrong for name, wrong in self.wrong.items() if name in other.wrong})

    def each(
        self, tensors: Mapping[str, np.ndarray], comparisons: Mapping[str, Comparison]
    ) -> dict[str, Match]:
        return {
            name: wrong.match(tensors[name], comparisons[name])
            for name, wrong in self.wrong.items()
            if name in comparisons
        }

    def match(
        self, tensors: Mapping[str, np.ndarray], comparisons: Mapping[str, Comparison]
    ) -> Match:
        """`comparisons` covers the model's outputs, and no marked tensor."""
        matches = set(self.each(tensors, comparisons).values())
        if any(found.wrong and name not in self.wrong for name, found in comparisons.items()):
            return Match.CHANGED
        if matches <= {Match.GONE}:
            return Match.GONE
        return Match.SAME if matches == {Match.SAME} else Match.CHANGED


def error_signature(message: str, names: Iterable[str] = ()) -> str:
    """An engine's first error, without what changes as a model shrinks: names, sizes, addresses."""
    line = next((line for line in message.splitlines() if line.strip()), "")
    line = re.sub(r"\{ForeignNode\[.*\]\}", "{region}", line)
    for name in sorted((name for name in names if name in line), key=len, reverse=True):
        line = re.sub(rf"(?<![\w/.]){re.escape(name)}(?![\w/])", "_", line)
    line = re.sub(r"\b__my\w+|\b0x[0-9a-fA-F]+", "_", line)
    # A source line number tells two assertions apart, so it stays.
    line = re.sub(r"(?<!\.cpp:)(?<!\.cc:)(?<!\.h:)(?<!\d)-?\d+", "#", line)
    return re.sub(r"#(?:[,x ]+#)+", "#", line).strip()


def buried_reason(message: str) -> str:
    """TensorRT's shape checks share a first line. The reason comes last, and may be cut short."""
    found = re.match(r".*\] *\n(?s:.*?)\nError is:\n(.*)", message)
    return found[1].removesuffix(")").rstrip(", ") if found else ""
