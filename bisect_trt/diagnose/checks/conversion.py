"""A model in FP16 or BF16 is as close to its FP32 original as the user asked."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.conversion.kept import Kept
from bisect_trt.conversion.margin import nearest_limit
from bisect_trt.conversion.study import share_shown
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.classify.conversion import conversion_loss, peak_over, study_of
from bisect_trt.diagnose.classify.quantisation import engine_outputs
from bisect_trt.diagnose.explain import conversion as words
from bisect_trt.thresholds import RUINOUS_ERROR


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    """The engine's own error counts if it ran and has no fault.

    A GPU may do better than the simulation. An engine on the CPU only seems to, as it skips Casts.
    """
    model = subject.model
    if subject.study is None or not model.problem.conversion.is_graded:
        return
    model.listener.step("conversion")
    study = study_of(model)
    loss = simulated = study.loss(Kept(), study.everything)
    sound = any(subject.that_ran()) and not any(run.bad for run in subject.runs)
    if sound and (outputs := engine_outputs(model)):
        measured = study.beside_float(outputs)
        trusted = bool(model.context.engine.gpu) and simulated.error <= RUINOUS_ERROR
        if trusted or not study.limit.allows(measured):
            loss = measured

    peak = peak_over([model.trial(sample.feeds) for sample in model.problem.samples])
    nearest = nearest_limit(study.graph, study.formats, peak)
    graded = words.graded(model.problem, study, loss, simulated=loss is simulated, nearest=nearest)
    if study.limit.allows(loss):
        yield CheckResult("passed", conversion=graded)
        return
    fault = conversion_loss(model, study, graded, study.limit.times(share_shown(simulated, loss)))
    yield CheckResult("failed", None, graded.summary, fault=fault, conversion=graded)
