"""What 16 bits cost a model against its FP32 original, and which nodes cost it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from bisect_trt.conversion.choice import Chooser
from bisect_trt.conversion.kept import Kept, Reason
from bisect_trt.conversion.margin import Peak, protected
from bisect_trt.conversion.study import ConversionStudy
from bisect_trt.core.findings import Conversion
from bisect_trt.diagnose.fault import Fault
from bisect_trt.diagnose.reproduce.whole_model import WholeModel
from bisect_trt.quantisation.loss import Limit
from bisect_trt.thresholds import RUINOUS_ERROR
from bisect_trt.trial import Trial


@dataclass(frozen=True, eq=False)
class ConversionLoss(Fault):
    """In its 16-bit type, the model is further from the FP32 original than the user accepts."""

    conversion: Conversion = field(kw_only=True)
    study: ConversionStudy = field(kw_only=True)  # `fix` goes on with it.
    cure: Kept | None = field(kw_only=True)  # None if not even FP32 throughout is one.


def study_of(model: WholeModel) -> ConversionStudy:
    """With no limit from the user, the outputs must still be of some use."""
    problem, asked = model.problem, model.problem.conversion
    original = model.context.for_graph(asked.original, model.listener) if asked.original else None
    feeds = [sample.feeds for sample in problem.samples]
    limit = asked.limit or Limit(RUINOUS_ERROR)
    return ConversionStudy(model.context, problem.config, feeds, limit, original)


def peak_over(trials: Sequence[Trial]) -> Peak:
    """Gives each tensor's largest magnitude over these inputs. A weight is read only once."""
    first, peaks = trials[0], dict[str, float]()
    for trial in trials:
        for name, fact in trial.expected.facts.items():
            peaks[name] = max(peaks.get(name, 0.0), fact.peak)
    return lambda name: peaks[name] if name in peaks else first.expected.peak(name)


def conversion_loss(
    model: WholeModel, study: ConversionStudy, conversion: Conversion, limit: Limit
) -> ConversionLoss:
    """`limit` is what the simulation has to meet, for the engine to meet the user's."""
    trials = [model.trial(sample.feeds) for sample in model.problem.samples]
    facts, margin = trials[0].expected.facts, model.problem.conversion.margin
    safe = protected(study.graph, study.formats, peak_over(trials), facts, margin)
    cure = Chooser(study, safe, facts)(study.everything, limit)
    reasons = cure.reasons if cure else {}
    names = [name for name, why in reasons.items() if why is Reason.LIMIT] or list(reasons)
    nodes = frozenset(study.graph.index[name] for name in names)
    proven = bool(nodes) and not study.limit.allows(study.loss(Kept(), study.everything))
    return ConversionLoss(
        trials[0],
        "precision",
        nodes,
        proven,
        engine_ran=False,
        conversion=conversion,
        study=study,
        cure=cure,
    )
