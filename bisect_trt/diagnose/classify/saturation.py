"""A quantiser whose range is too small clips in every engine alike. That is told by unclipping."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from bisect_trt.diagnose.classify.agreement import NOTABLE_ERROR
from bisect_trt.diagnose.explain.describe import measurements, node_infos
from bisect_trt.diagnose.record import Fault, Record
from bisect_trt.findings import Evidence, Finding
from bisect_trt.numerics.distance import distance
from bisect_trt.trial.trial import Trial

_BEYOND = 1.25  # Calibration clips a little on purpose.
_MOST_TRIED = 4


@dataclass(frozen=True, eq=False)
class _Clipping:
    node: int
    message: str
    unclipped: dict[str, np.ndarray]  # The outputs, had this one quantiser not clipped.


def warn(trial: Trial, record: Record) -> None:
    """Needs only the reference, so it also works with no GPU."""
    for clipping in _clippings(trial):
        moved = _apart(trial.expected.values(trial.outputs), clipping.unclipped)
        if moved > NOTABLE_ERROR:
            record.warn(f"{clipping.message}. Unclipped, an output moves by {moved:.0%}.")


def explains_expected(export: Fault) -> Fault | None:
    """For outputs that differ from those that the user expects, if one quantiser is why."""
    trial, theirs = export.trial, export.observation
    assert theirs is not None
    expected = dict(theirs.tensors)
    before = _apart(expected, trial.expected.values(trial.outputs))
    for clipping in _clippings(trial):
        if (after := _apart(expected, clipping.unclipped)) < before / 3:
            cure = f"unclipped there, the error falls from {before:.2g} to {after:.2g}"
            finding = Finding(
                "precision",
                proven=True,
                nodes=node_infos(trial, [clipping.node]),
                summary=f"{clipping.message}.",
                cause="saturation",
                message=clipping.message,
                affected_outputs=tuple(theirs.symptom.wrong),
                output_errors=measurements(theirs.comparisons),
                evidence=(
                    Evidence("engines_agree", True, "the candidate matches the reference"),
                    Evidence("unclipping_cures", True, cure),
                ),
                next_step="Calibrate again on data like this input, or leave that tensor in float.",
            )
            return Fault(finding, trial, nodes=frozenset({clipping.node}))
    return None


def _clippings(trial: Trial) -> list[_Clipping]:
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
        if ratio < _BEYOND:
            break
        values = trial.expected.values([source, restored])
        wide, held = values[source], values[restored]
        # Clipping at zero is how a Relu is folded into an unsigned quantiser.
        clipped = (np.abs(wide) > np.abs(held).max()) & (held != 0)
        if clipped.any():
            message = (
                f"{graph.nodes[index].name} reads values up to {np.abs(wide[clipped]).max():.3g}; "
                f"its range ends at {np.abs(held).max():.3g}, so it clips {clipped.mean():.1%}"
            )
            outputs = trial.replay({restored: np.where(clipped, wide, held)}).tensors
            found.append(_Clipping(index, message, dict(outputs)))
    return found


def _apart(ones: dict[str, np.ndarray], others: dict[str, np.ndarray]) -> float:
    alike = [n for n in ones if n in others and ones[n].shape == others[n].shape]
    return max(
        (distance(ones[n], others[n]).bulk for n in alike if ones[n].dtype != object), default=0.0
    )
