"""Which boxes NonMaxSuppression may keep: however ties fall, each loser has a box that beats it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bisect_trt.thresholds import PUSH_DISTANCE


@dataclass(frozen=True, eq=False)
class Suppression:
    """The operands of one NonMaxSuppression, and how far rounding can move them."""

    corners: np.ndarray  # For each image and box: the two low coordinates, then the two high.
    scores: np.ndarray  # For each image, class and box.
    most: int  # Boxes that are kept of each class.
    overlap: float  # A box that overlaps a better one by more than this goes.
    least_score: float
    corner_slack: float
    score_slack: float
    overlap_slack: float

    def allows(self, picked: np.ndarray) -> bool:
        """`picked` has the image, the class and the box in each row."""
        if picked.ndim != 2 or picked.shape[1] != 3:
            return False
        if (picked < 0).any() or (picked >= self.scores.shape).any():
            return False
        for image, label in np.ndindex(self.scores.shape[:2]):
            kept = picked[(picked[:, 0] == image) & (picked[:, 1] == label), 2]
            corners, scores = self.corners[image], self.scores[image, label]
            if not self._may_stay(corners[kept], scores[kept]):
                return False
            if not self._others_may_go(corners, scores, kept):
                return False
        return True

    def _may_stay(self, corners: np.ndarray, scores: np.ndarray) -> bool:
        if len(scores) > self.most or (scores < self.least_score - self.score_slack).any():
            return False
        for position, box in enumerate(corners):
            least = _overlaps(box, corners[:position], -self.corner_slack)
            if (least > self.overlap + self.overlap_slack).any():
                return False
        return True

    def _others_may_go(self, corners: np.ndarray, scores: np.ndarray, kept: np.ndarray) -> bool:
        needed = self.least_score
        if len(kept) == self.most:
            needed = max(needed, scores[kept].min(initial=np.inf))
        unbeaten = np.setdiff1d(np.flatnonzero(scores > needed + self.score_slack), kept)
        for box in kept:
            most = _overlaps(corners[box], corners[unbeaten], self.corner_slack)
            is_better = scores[box] >= scores[unbeaten] - self.score_slack
            unbeaten = unbeaten[~(is_better & (most >= self.overlap - self.overlap_slack))]
        return not len(unbeaten)


def suppression_of(
    node: onnx.NodeProto, runs: Mapping[str, Sequence[np.ndarray]], one_rounding: float
) -> Suppression | None:
    """`runs` has each operand's exact value, and then its rounded ones. None if any is infinite."""
    boxes, scores = (runs[name] for name in node.input[:2])
    if not all(np.isfinite(run).all() for run in (*boxes, *scores)):
        return None

    def setting(position: int, default: float) -> float:
        name = node.input[position] if position < len(node.input) else ""
        return float(runs[name][0].item()) if name else default

    def slack(values: Sequence[np.ndarray]) -> float:
        moves = [np.abs(run - values[0]).max(initial=0) for run in values]
        moves.append(one_rounding * np.abs(values[0]).max(initial=0))
        return 2 * PUSH_DISTANCE * float(max(moves))

    first, second = np.split(boxes[0].astype(np.float64), 2, -1)
    if any(each.name == "center_point_box" and each.i for each in node.attribute):
        first, second = first - second / 2, first + second / 2
    return Suppression(
        np.concatenate([np.minimum(first, second), np.maximum(first, second)], -1),
        scores[0],
        most=int(setting(2, 0)),
        overlap=setting(3, 0),
        least_score=setting(4, -float(np.finfo(np.float32).max)),
        corner_slack=slack(boxes),
        score_slack=slack(scores),
        overlap_slack=2 * PUSH_DISTANCE * one_rounding,
    )


def picks_twice(node: onnx.NodeProto, picked: np.ndarray) -> bool:
    """Whether NonMaxSuppression gave a box twice. That needs no knowledge of its operands."""
    if node.op_type != "NonMaxSuppression" or picked.ndim != 2:
        return False
    return len(np.unique(picked, axis=0)) < len(picked)


def _overlaps(box: np.ndarray, others: np.ndarray, slack: float) -> np.ndarray:
    """The most that the intersection over union can be, or for a negative `slack` the least."""

    def area(low: np.ndarray, high: np.ndarray, more: float) -> np.ndarray:
        return np.asarray((high - low + more).clip(0).prod(-1))

    shared = area(np.maximum(box[:2], others[:, :2]), np.minimum(box[2:], others[:, 2:]), slack)
    both = area(box[:2], box[2:], -slack) + area(others[:, :2], others[:, 2:], -slack)
    return np.asarray(shared / np.maximum(both - shared, 1e-30))
