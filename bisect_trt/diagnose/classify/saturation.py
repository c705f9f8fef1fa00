"""A quantiser whose range is too small clips in every engine alike. That is told by unclipping."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from bisect_trt.diagnose.explain import causes
from bisect_trt.diagnose.fault import Cause, Fault
from bisect_trt.numerics.distance import distance
from bisect_trt.thresholds import CLIPPED_FROM, NOTABLE_ERROR, TELLING_FACTOR
from bisect_trt.trial import Trial

_MOST_TRIED = 4


@dataclass(frozen=True, eq=False)
class Saturation(Fault):
    errors: tuple[float, float] = (0.0, 0.0)  # Against the user's values: as it is, and unclipped.


def warn(trial: Trial) -> None:
    """Needs only the reference, so it also works with no GPU."""
    for cause, unclipped in _clippings(trial):
        if (moved := _apart(trial.expected.values(trial.outputs), unclipped)) > NOTABLE_ERROR:
            trial.listener.warn(causes.clipping(trial, cause, moved))


def behind(export: Fault) -> Saturation | None:
    """The quantiser whose clipping explains why the outputs are not those that the user expects."""
    trial, theirs = export.trial, export.observation
    assert theirs is not None
    before = _apart(dict(theirs.tensors), trial.expected.values(trial.outputs))
    for cause, unclipped in _clippings(trial):
        if (after := _apart(dict(theirs.tensors), unclipped)) < before / TELLING_FACTOR:
            fault = Saturation(
                trial, "precision", frozenset({cause.node}), proven=True, observation=theirs
            )
            return replace(fault, cause=cause, errors=(before, after), engine_ran=export.engine_ran)
    return None


def _clippings(trial: Trial) -> list[tuple[Cause, dict[str, np.ndarray]]]:
    """Each quantiser that clips, with the outputs as they would be if it did not."""
    graph = trial.graph
    pairs = []
    for index in sorted(graph.quantizers & trial.nodes - graph.derived):
        restorer = next((r for r in graph.readers(index) if r in graph.quantizers), None)
        if restorer is not None and "Dequantize" not in graph.nodes[index].op_type:
            source, restored = graph.nodes[index].input[0], graph.writes[restorer][0]
            facts = trial.expected.facts
            if source in facts and restored in facts and facts[restored].peak:
                pairs.append((facts[source].peak / facts[restored].peak, index, source, restored))

    found = []
    for ratio, index, source, restored in sorted(pairs, reverse=True)[:_MOST_TRIED]:
        if ratio < CLIPPED_FROM:
            break
        values = trial.expected.values([source, restored])
        wide, held = values[source], values[restored]
        # Clipping at zero is how a Relu is folded into an unsigned quantiser.
        clipped = (np.abs(wide) > np.abs(held).max()) & (held != 0)
        if clipped.any():
            peak, limit = np.abs(wide[clipped]).max(), np.abs(held).max()
            cause = Cause("saturation", index, peak, limit=limit, share=clipped.mean())
            outputs = trial.replay({restored: np.where(clipped, wide, held)}).tensors
            found.append((cause, dict(outputs)))
    return found


def _apart(ones: dict[str, np.ndarray], others: dict[str, np.ndarray]) -> float:
    alike = [n for n in ones if n in others and ones[n].shape == others[n].shape]
    return max(
        (distance(ones[n], others[n]).bulk for n in alike if ones[n].dtype != object), default=0.0
    )
