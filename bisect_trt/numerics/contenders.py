"""Which indices TopK, ArgMax or ArgMin may give: a tie excuses only those with close scores."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from bisect_trt.thresholds import PUSH_DISTANCE

_RUNNERS_UP = 4  # Their noise counts too, beside that of the scores that are picked.


@dataclass(frozen=True, eq=False)
class Contenders:
    scores: np.ndarray  # With the ranked axis last, and negated if the smallest win.
    slack: np.ndarray  # For each row: how far apart two scores can be, and still change places.
    axis: int
    ordered: bool

    def allow(self, right: np.ndarray, picked: np.ndarray) -> bool:
        """Whether each index ties with the right one, no clear winner is left out, none repeats."""
        if right.shape != picked.shape or not picked.size:
            return True
        if picked.ndim < self.scores.ndim:
            right, picked = (np.expand_dims(each, self.axis) for each in (right, picked))
        right, picked = (np.moveaxis(each, self.axis, -1) for each in (right, picked))
        if picked.min() < 0 or picked.max() >= self.scores.shape[-1]:
            return False
        if not np.diff(np.sort(picked)).all():
            return False
        best, got = (np.take_along_axis(self.scores, each, -1) for each in (right, picked))
        is_picked = np.zeros(self.scores.shape, bool)
        np.put_along_axis(is_picked, picked, values=True, axis=-1)
        left_out = ~np.take_along_axis(is_picked, right, -1)
        with np.errstate(invalid="ignore"):
            # Where scores lie close, to leave one out shifts each later one by only a little.
            if (left_out & (best - got.min(-1, keepdims=True) > self.slack)).any():
                return False
            if not self.ordered:
                best, got = np.sort(best), np.sort(got)
            return not (np.abs(best - got) > self.slack).any()


def picks_of(node: onnx.NodeProto) -> str | None:
    """The output that holds indices, if this node ranks."""
    position = {"ArgMax": 0, "ArgMin": 0, "TopK": 1}.get(node.op_type)
    return node.output[position] if position is not None and node.output[position:] else None


def is_unordered(node: onnx.NodeProto) -> bool:
    return node.op_type == "TopK" and not _attribute(node, "sorted", 1)


def ranked_axis(node: onnx.NodeProto) -> int:
    return _attribute(node, "axis", 0 if node.op_type.startswith("Arg") else -1)


def contenders_of(
    node: onnx.NodeProto, runs: Sequence[np.ndarray], picks: np.ndarray, one_rounding: float
) -> Contenders:
    """`runs` holds the exact scores, and then those of each perturbed run."""
    axis = ranked_axis(node)
    scores, *others = (np.moveaxis(run, axis, -1) for run in runs)
    count = picks.shape[axis] if node.op_type == "TopK" else 1
    largest = node.op_type != "ArgMin" and _attribute(node, "largest", 1)
    near = np.argsort(-scores if largest else scores)[..., : count + _RUNNERS_UP]
    top = np.take_along_axis(scores, near, -1)
    with np.errstate(invalid="ignore"):
        moves = [np.abs(np.take_along_axis(run, near, -1) - top) for run in others]
        moves.append(one_rounding * np.abs(top))
    moved = np.nan_to_num(np.max(moves, 0), posinf=0).max(-1, keepdims=True, initial=0)
    signed = np.ascontiguousarray(scores if largest else -scores)
    return Contenders(signed, 2 * PUSH_DISTANCE * moved, axis, not is_unordered(node))


def _attribute(node: onnx.NodeProto, name: str, default: int) -> int:
    return next((a.i for a in node.attribute if a.name == name), default)
