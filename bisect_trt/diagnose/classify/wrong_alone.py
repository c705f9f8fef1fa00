"""Nodes that are wrong when cut out, where the user's outputs are too noisy or coarse to tell."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass

from bisect_trt.core.experiment import Form
from bisect_trt.core.findings import Kind
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.locate.lead import leads_in_stretch
from bisect_trt.diagnose.locate.stretches import Stretches
from bisect_trt.diagnose.reduce.isolate import Cut, isolate
from bisect_trt.trial import Trial


@dataclass(frozen=True, eq=False, kw_only=True)
class WrongAlone(Fault):
    """Never proven, since nothing shows that the user's own build has it."""

    isolated: Cut


def wrong_alone(trial: Trial, cut: Cut) -> WrongAlone:
    kind: Kind = "operator" if len(cut.part.nodes) == 1 else "fusion"
    if cut.rate:
        kind = "nondeterministic"
    return WrongAlone(trial, kind, cut.part.nodes, cut=cut.trial, rate=cut.rate, isolated=cut)


def cut_out(stretches: Stretches, ends: list[str]) -> Iterator[WrongAlone]:
    """Cuts these stretches out, and yields those that stay wrong on the reference's values."""
    trial = stretches.trial.but(form=Form.COPY)
    named: set[int] = set()
    for end in ends:
        cuts = (
            isolate(trial, lead, (), (), ()) for lead in leads_in_stretch(trial, stretches, end)
        )
        cut = next(filter(None, cuts), None)
        if cut and not cut.part.nodes <= named:  # One node can lie in two stretches.
            named |= cut.part.nodes
            yield wrong_alone(trial, cut)
