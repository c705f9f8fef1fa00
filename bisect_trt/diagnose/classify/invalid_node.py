"""A node that neither ONNX Runtime nor ONNX's own evaluator can run on these inputs."""

from __future__ import annotations

from dataclasses import dataclass

from bisect_trt.diagnose.fault import Fault
from bisect_trt.trial import Trial


@dataclass(frozen=True, eq=False)
class InvalidNode(Fault):
    reason: str = ""  # ONNX Runtime's.

    @property
    def gives_no_values(self) -> bool:
        return True


def invalid_node(trial: Trial) -> InvalidNode | None:
    live = trial.graph.ancestors(trial.outputs, trial.given)
    for name, gap in trial.expected.survey.gaps.items():
        if gap.invalid and (index := trial.graph.index[name]) in live:
            return InvalidNode(trial, "model", frozenset({index}), proven=True, reason=gap.reason)
    return None
