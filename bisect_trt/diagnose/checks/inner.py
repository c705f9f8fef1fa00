"""The reference gives the framework's inner values too. This needs no engine."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from bisect_trt.diagnose.checks.expected import on_sample
from bisect_trt.diagnose.checks.result import CheckResult
from bisect_trt.diagnose.checks.subject import Subject
from bisect_trt.diagnose.classify.export import (
    ExportDiffers,
    as_the_framework_rounds,
    compare_expected,
    left_to_the_framework,
)
from bisect_trt.diagnose.classify.first_difference import first_difference
from bisect_trt.diagnose.explain import export as words
from bisect_trt.diagnose.locate.export_search import ExportSearch
from bisect_trt.diagnose.locate.framework import FrameworkValues
from bisect_trt.diagnose.reproduce.observe import ModelRun
from bisect_trt.inputs.bind import Sample


def check(subject: Subject, earlier: Sequence[CheckResult]) -> Iterator[CheckResult]:
    model = subject.model
    samples = [sample for sample in model.problem.samples if sample.inner]
    if not samples:
        return
    model.listener.step("compare with the framework")
    failed = [each for each in earlier if each.check == "expected" and each.state == "failed"]
    if failed:
        # Another cause, such as a quantiser or the engine, may have been found for the outputs.
        outputs = failed[0].fault
        if isinstance(outputs, ExportDiffers) and outputs.differing[0].inner:
            yield _compared(subject, outputs.differing[0], outputs)
        return
    for sample in samples:
        result = _compared(subject, sample, None)
        yield result
        if result.state == "failed":
            return


def _compared(subject: Subject, sample: Sample, outputs: ExportDiffers | None) -> CheckResult:
    """`outputs` is the fault that the outputs have shown, if they have."""
    ours, model = on_sample(subject, sample), subject.model
    trial = as_the_framework_rounds(model.trial(sample.feeds), {**sample.inner, **sample.expected})
    values = FrameworkValues(trial, sample, left_to_the_framework(trial))
    search = ExportSearch(values)
    at = search.first_difference()
    # The user's own criterion has passed the outputs, and says what is good enough.
    is_tolerated = not outputs and model.problem.judge is not None and bool(sample.expected)
    if at and (outputs or at.certain) and not is_tolerated:
        fault = first_difference(values, search, at, outputs or _outputs_agree(ours))
        if outputs or fault.wrong_alone:
            return CheckResult("failed", ours, words.INNER_DIFFERS, fault=fault)
    if outputs:
        return CheckResult("not done", ours, words.NOT_LOCATED)
    if at and not at.certain and not is_tolerated:
        return CheckResult("not done", ours, *words.may_differ(at))
    matched = len(values.values) - len(values.unmatched)
    if not values.agreeing and not is_tolerated:
        return CheckResult("not done", ours, *words.NOTHING_MATCHES)
    if sample is next(each for each in model.problem.samples if each.inner):
        model.listener.note(words.matched(sample, matched, values.unmatched))
    return CheckResult("passed", ours)


def _outputs_agree(ours: ModelRun) -> ExportDiffers:
    return ExportDiffers(
        ours.trial,
        observation=compare_expected(ours),
        engine_ran=bool(ours.observation.comparisons) and not ours.bad,
        differing=(ours.setup.sample,),
    )
