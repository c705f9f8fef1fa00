"""Values fit the types and the quantisers that hold them. This needs only the reference."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.conversion.margin import nearest_limit
from bisect_trt.core.experiment import Status
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.classify import number_formats, saturation
from bisect_trt.diagnose.classify.conversion import peak_over
from bisect_trt.diagnose.classify.out_of_range import out_of_range
from bisect_trt.diagnose.explain import conversion as words
from bisect_trt.diagnose.reproduce.observe import ModelRun, without_running


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    """Where the engine ran and its outputs were right, a value beyond its range is a warning.

    Where it did not run, the reference stands in for it on each of the user's samples.
    """
    if subject.not_run:
        return
    model, inputs = subject.model, _inputs(subject)
    low = [run for run in inputs if run.trial.expected.low_precision]
    for run in low:
        sample, ran = run.setup.sample, run.observation.outcome.status is Status.RAN
        given = run.setup.origin is None and not sample.random
        if given and not ran and (fault := out_of_range(run.trial, sample.label)):
            yield CheckResult("failed", run, words.out_of_range(fault), fault=fault)
            return
        yield CheckResult("passed", run, cautions=number_formats.cautions(run.trial))
    if real := [run.trial for run in low if not run.setup.sample.random]:
        nearest = nearest_limit(model.context.graph, real[0].expected.formats, peak_over(real))
        if nearest and 1 / model.problem.conversion.margin < nearest.share <= 1:
            yield CheckResult("passed", cautions=(words.little_room(nearest),))
    if not model.problem.build_only:
        saturation.warn(subject.runs[0].trial)
    elif subject.runs[0].trial.expected.low_precision:
        model.listener.note(words.gate_passed(len(low)))


def _inputs(subject: Subject) -> list[ModelRun]:
    """The inputs whose ranges are checked. With no run, that is each of the user's samples."""
    problem = subject.model.problem
    if any(subject.that_ran()):
        return list(subject.runs)
    runs = [] if problem.build_only else list(subject.runs)
    others = (s for s in problem.samples if all(each.setup.sample is not s for each in runs))
    return runs + [without_running(subject.model, sample) for sample in others if not sample.random]
