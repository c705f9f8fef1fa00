"""How a draft fared with the verifier."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from bisect_trt.core.experiment import Status
from bisect_trt.fix.draft import Draft
from bisect_trt.fix.verifier.inputs import Input
from bisect_trt.numerics.compare import Comparison


@dataclass(frozen=True, eq=False)
class Grade:
    """Whether a draft passed, and if not, why and on which input."""

    status: Status
    objection: str = ""  # Empty if it passed.
    failed_on: Input | None = None
    outputs: Mapping[str, Comparison] = field(default_factory=dict)  # The worst of each.
    covers: tuple[str, ...] = ()
    named: frozenset[str] = frozenset()  # The nodes that the parser refused.
    runs_differ: bool = False  # Then `outputs` compares two runs with each other.

    @property
    def passed(self) -> bool:
        return not self.objection


@dataclass(frozen=True, eq=False)
class GradedDraft:
    draft: Draft
    grade: Grade
