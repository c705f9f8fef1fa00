"""Splits a quantised model's error in two: the engine's share, and that of quantisation itself."""

from __future__ import annotations

from dataclasses import dataclass, field, replace

from bisect_trt.core.experiment import Status
from bisect_trt.core.findings import Quantisation, finite_or_none
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.numerics.evaluation import Tensors
from bisect_trt.quantisation.study import Study


@dataclass(frozen=True, eq=False)
class QuantisationLoss(Fault):
    """The Q/DQ model is further from float than the user accepts, on the reference too."""

    cost: Quantisation = field(kw_only=True)


def quantisation_loss(model: WholeModel, cost: Quantisation) -> QuantisationLoss:
    """Simulated pairs are not in the user's model, so the layers that they serve are named."""
    graph = model.problem.graph
    culprits = [each for each in cost.ranking if each.culprit]
    names = [name for q in culprits for name in (q.readers if cost.simulated else [q.name])]
    nodes = frozenset(graph.index[name] for name in names if name in graph.index)
    trial = model.trial(model.problem.samples[0].feeds)
    return QuantisationLoss(trial, "precision", nodes, not cost.simulated, cost=cost)


def with_engine(cost: Quantisation, model: WholeModel, study: Study) -> Quantisation:
    """Adds how far the engine is from the Q/DQ model and from float, if it runs."""
    if not (outputs := engine_outputs(model)):
        return cost
    own, total = study.beside_itself(outputs), study.beside_float(outputs)
    return replace(
        cost, engine_error=finite_or_none(own.error), total_error=finite_or_none(total.error)
    )


def engine_outputs(model: WholeModel) -> dict[int, Tensors]:
    """By position, for the samples that a profile holds. Empty unless all of those run."""
    found = {}
    for position, sample in enumerate(model.problem.samples):
        if (profile := model.profile_holding(sample.feeds)) is not None:
            outcome = model.trial(sample.feeds, profile).attempt()
            if outcome.status is not Status.RAN:
                return {}
            found[position] = outcome.tensors
    return found
